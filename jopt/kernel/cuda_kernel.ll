; One batch element in each thread. A warp owns a range of the batch, and its threads take elements
; from that range as they finish. Votes keep the warp's threads in the same stage.
;
; A phase is one bit of an i64: bit 0 for step, 16 for check, 32 for recover and 48 for done.

define ptx_kernel void @jopt_kernel($parameters) "nvvm.maxntid"="$block_size" "nvvm.maxnreg"="$register_limit" {
entry:
  %buffers = alloca [$buffer_count x ptr]
  %state = alloca [$state_bytes x i8], align 8
  %local = alloca [$local_bytes x i8], align 8
  %recovery_buffers = alloca [$buffer_count x ptr]
  %recovery_state = alloca [$state_bytes x i8], align 8
  %phase = alloca i64
  %index = alloca i32
  %next_index = alloca i32
$store_buffers
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %lane = and i32 %thread, 31
  %warp_in_block = lshr i32 %thread, 5
  %first_warp = mul i32 %block, $warps_per_block
  %warp = add i32 %first_warp, %warp_in_block
  %shared = getelementptr [$block_bytes x i8], ptr %scratch, i32 %block
  %warps = getelementptr i8, ptr %shared, i64 $shared_bytes
  %global = getelementptr [$warp_bytes x i8], ptr %warps, i32 %warp_in_block
  %element_count = load i32, ptr %argument0
  %range_field = getelementptr i32, ptr %argument0, i64 2
  %range_length = load i32, ptr %range_field
  %range_start = mul i32 %warp, %range_length
  %range_limit = add i32 %range_start, %range_length
  %range_end = call i32 @llvm.umin.i32(i32 %range_limit, i32 %element_count)
  %lane_bit = shl i32 1, %lane
  %lower_lanes = sub i32 %lane_bit, 1
  store i64 0, ptr %phase
  store i32 %range_start, ptr %next_index
  %is_first = icmp eq i32 %thread, 0
  br i1 %is_first, label %prepare, label %prepared
prepare:
  call void @prepare($arguments)
  br label %prepared
prepared:
  call void @llvm.nvvm.barrier0()
  br label %cycle

cycle:
  %is_free = call i1 @has_phase(ptr %phase, i64 0)
  %free = call i32 @vote(i1 %is_free)
  %first_index = load i32, ptr %next_index
  %free_below = and i32 %free, %lower_lanes
  %rank = call i32 @llvm.ctpop.i32(i32 %free_below)
  %new_index = add i32 %first_index, %rank
  %free_count = call i32 @llvm.ctpop.i32(i32 %free)
  %claimed_end = add i32 %first_index, %free_count
  %following_index = call i32 @llvm.umin.i32(i32 %claimed_end, i32 %range_end)
  store i32 %following_index, ptr %next_index
  %is_in_range = icmp ult i32 %new_index, %range_end
  %should_start = and i1 %is_free, %is_in_range
  br i1 %should_start, label %start, label %test_step
start:
  store i32 %new_index, ptr %index
  call void @read_inputs($arguments, i32 0, i32 %new_index)
  %started = call i64 @start($arguments, i32 1)
  store i64 %started, ptr %phase
  br label %test_step

; Step until the idle threads have wasted as much work as a refill costs.
test_step:
  %idle_before = phi i32 [0, %cycle], [0, %start], [%idle_total, %take_step], [%idle_total, %step]
  %is_stepping = call i1 @has_phase(ptr %phase, i64 1)
  %stepping = call i32 @vote(i1 %is_stepping)
  %idle = xor i32 %stepping, -1
  %idle_count = call i32 @llvm.ctpop.i32(i32 %idle)
  %idle_sum = add i32 %idle_before, %idle_count
  %idle_total = add i32 %idle_sum, 1
  %is_any_stepping = icmp ne i32 %stepping, 0
  %is_first_step = icmp eq i32 %idle_before, 0
  %is_cheap = icmp ult i32 %idle_total, $idle_limit
  %is_worthwhile = or i1 %is_first_step, %is_cheap
  %should_step = and i1 %is_any_stepping, %is_worthwhile
  br i1 %should_step, label %take_step, label %test_check
take_step:
  br i1 %is_stepping, label %step, label %test_step
step:
  %stepped = call i64 @step($arguments, i32 1)
  store i64 %stepped, ptr %phase
  br label %test_step

test_check:
  %is_checking = call i1 @has_phase(ptr %phase, i64 u0x10000)
  br i1 %is_checking, label %check, label %test_recover
check:
  %checked = call i64 @check($arguments, i32 1)
  store i64 %checked, ptr %phase
  br label %test_recover

; Threads wait for `recover` until a quarter of the warp needs it, or no other thread has work.
test_recover:
  %is_waiting = call i1 @has_phase(ptr %phase, i64 u0x100000000)
  %waiting = call i32 @vote(i1 %is_waiting)
  %is_empty = call i1 @has_phase(ptr %phase, i64 0)
  %is_blocked = or i1 %is_waiting, %is_empty
  %blocked = call i32 @vote(i1 %is_blocked)
  %waiting_count = call i32 @llvm.ctpop.i32(i32 %waiting)
  %is_crowded = icmp uge i32 %waiting_count, 8
  %is_stalled = icmp eq i32 %blocked, -1
  %is_due = or i1 %is_crowded, %is_stalled
  %should_recover = and i1 %is_waiting, %is_due
  br i1 %should_recover, label %recover, label %test_done
; It works on copies, so that the other stages can keep the originals in registers.
recover:
  call void @llvm.memcpy.p0.p0.i64(ptr align 8 %recovery_buffers, ptr align 8 %buffers, i64 $buffer_table_bytes, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr align 8 %recovery_state, ptr align 8 %state, i64 $state_bytes, i1 false)
  %recovered = call i64 @recover($recovery_arguments, i32 1)
  call void @llvm.memcpy.p0.p0.i64(ptr align 8 %state, ptr align 8 %recovery_state, i64 $state_bytes, i1 false)
  store i64 %recovered, ptr %phase
  br label %test_done

test_done:
  %is_done = call i1 @has_phase(ptr %phase, i64 u0x1000000000000)
  br i1 %is_done, label %finish, label %test_end
finish:
  call i64 @finish($arguments, i32 1)
  %done_index = load i32, ptr %index
  call void @write_outputs($arguments, i32 0, i32 %done_index)
  store i64 0, ptr %phase
  br label %test_end

test_end:
  %is_finished = call i1 @has_phase(ptr %phase, i64 0)
  %finished = call i32 @vote(i1 %is_finished)
  %is_warp_empty = icmp eq i32 %finished, -1
  %is_exhausted = icmp uge i32 %following_index, %range_end
  %is_end = and i1 %is_warp_empty, %is_exhausted
  br i1 %is_end, label %return, label %cycle
return:
  ret void
}

define internal i1 @has_phase(ptr %phase, i64 %expected) alwaysinline {
  %actual = load i64, ptr %phase
  %result = icmp eq i64 %actual, %expected
  ret i1 %result
}

define internal i32 @vote(i1 %condition) alwaysinline convergent {
  %lanes = call i32 @llvm.nvvm.vote.ballot.sync(i32 -1, i1 %condition)
  ret i32 %lanes
}

declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare i32 @llvm.nvvm.vote.ballot.sync(i32, i1)
declare void @llvm.nvvm.barrier0()
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare i32 @llvm.ctpop.i32(i32)
declare i32 @llvm.umin.i32(i32, i32)
