; One thread's loop over the batch. Each SIMD lane of the active group holds one batch element, and a
; finished lane takes the next. A lane that needs `recover` moves to the waiting group, which runs
; that stage when it is full.
;
; The phases of a group are four 16-bit lane masks in one i64: step, check, recover and done. A lane
; in none of them is free. A group's memory starts with the batch index of each lane.

; What XLA holds for an executable: the entry point, and a flag that is set when it is destroyed.
@instance = global { ptr, i64 } { ptr @run_worker, i64 0 }

define internal void @run_worker(ptr %job, i64 %worker) nounwind {
entry:
  %active = alloca ptr
  %waiting = alloca ptr
  %active_phases = alloca i64
  %waiting_phases = alloca i64
  %next_index = alloca i64
  %chunk_end = alloca i64
  %buffers = getelementptr i8, ptr %job, i64 $buffer_table_offset
  %settings = load ptr, ptr %buffers
  %element_count32 = load i32, ptr %settings
  %element_count = zext i32 %element_count32 to i64
  %chunk_field = getelementptr i32, ptr %settings, i64 2
  %chunk_size32 = load i32, ptr %chunk_field
  %chunk_size = zext i32 %chunk_size32 to i64
  %workers = getelementptr i8, ptr %job, i64 $job_bytes
  %shared = getelementptr [$worker_bytes x i8], ptr %workers, i64 %worker
  %first_group = getelementptr i8, ptr %shared, i64 $shared_bytes
  %second_group = getelementptr i8, ptr %first_group, i64 $group_bytes
  %temporary = getelementptr i8, ptr %second_group, i64 $group_bytes
  store ptr %first_group, ptr %active
  store ptr %second_group, ptr %waiting
  store i64 0, ptr %active_phases
  store i64 0, ptr %waiting_phases
  store i64 0, ptr %next_index
  store i64 0, ptr %chunk_end
  call void @prepare(ptr %buffers, ptr %shared, ptr %temporary, ptr %first_group)
  br label %cycle

cycle:
  %group = load ptr, ptr %active
  %other_group = load ptr, ptr %waiting
  %occupied = call i32 @get_occupied_lanes(ptr %active_phases)
  %free = xor i32 %occupied, $all_lanes
  br label %fill

; Give each free lane an element. Elements are claimed from the job's counter in chunks.
fill:
  %unfilled = phi i32 [%free, %cycle], [%unfilled, %claim], [%still_unfilled, %read]
  %index = load i64, ptr %next_index
  %end = load i64, ptr %chunk_end
  %is_full = icmp eq i32 %unfilled, 0
  %is_exhausted = icmp uge i64 %index, %element_count
  %is_filled = or i1 %is_full, %is_exhausted
  br i1 %is_filled, label %filled, label %test_chunk
test_chunk:
  %has_element = icmp ult i64 %index, %end
  br i1 %has_element, label %read, label %claim
claim:
  %chunk_start = atomicrmw add ptr %job, i64 %chunk_size monotonic
  %claimed_end = add i64 %chunk_start, %chunk_size
  store i64 %chunk_start, ptr %next_index
  store i64 %claimed_end, ptr %chunk_end
  br label %fill
read:
  %free_lane = call i32 @llvm.cttz.i32(i32 %unfilled, i1 true)
  %index32 = trunc i64 %index to i32
  %index_field = getelementptr i32, ptr %group, i32 %free_lane
  store i32 %index32, ptr %index_field
  call void @read_inputs(ptr %buffers, ptr %shared, ptr %temporary, ptr %group, i32 %free_lane, i32 %index32)
  %following_index = add i64 %index, 1
  store i64 %following_index, ptr %next_index
  %still_unfilled = call i32 @clear_lowest_bit(i32 %unfilled)
  br label %fill
filled:
  %new_lanes = xor i32 %free, %unfilled
  %has_new_lanes = icmp ne i32 %new_lanes, 0
  br i1 %has_new_lanes, label %start, label %test_step
start:
  %started = call i64 @start(ptr %buffers, ptr %shared, ptr %temporary, ptr %group, i32 %new_lanes)
  call void @set_phases(ptr %active_phases, i32 %new_lanes, i64 %started)
  br label %test_step

; Step until the idle lanes have wasted as much work as a refill costs.
test_step:
  %idle_before = phi i32 [0, %filled], [0, %start], [%idle_total, %step]
  %stepping = call i32 @get_lanes(ptr %active_phases, i64 0)
  %is_stepping = icmp ne i32 %stepping, 0
  %is_worthwhile = icmp ult i32 %idle_before, $idle_limit
  %should_step = and i1 %is_stepping, %is_worthwhile
  br i1 %should_step, label %step, label %test_check
step:
  %stepped = call i64 @step(ptr %buffers, ptr %shared, ptr %temporary, ptr %group, i32 %stepping)
  call void @set_phases(ptr %active_phases, i32 %stepping, i64 %stepped)
  %still_stepping = call i32 @get_lanes(ptr %active_phases, i64 0)
  %idle = xor i32 %still_stepping, $all_lanes
  %idle_count = call i32 @llvm.ctpop.i32(i32 %idle)
  %idle_total = add i32 %idle_before, %idle_count
  br label %test_step

test_check:
  %checking = call i32 @get_lanes(ptr %active_phases, i64 16)
  %is_checking = icmp ne i32 %checking, 0
  br i1 %is_checking, label %check, label %test_recover
check:
  %checked = call i64 @check(ptr %buffers, ptr %shared, ptr %temporary, ptr %group, i32 %checking)
  call void @set_phases(ptr %active_phases, i32 %checking, i64 %checked)
  br label %test_recover

; Exchange each lane that needs `recover` with one of the waiting group that does not.
test_recover:
  %arriving = call i32 @get_lanes(ptr %active_phases, i64 32)
  %queued = call i32 @get_lanes(ptr %waiting_phases, i64 32)
  %is_arriving = icmp ne i32 %arriving, 0
  br i1 %is_arriving, label %test_room, label %test_done
test_room:
  %room = xor i32 %queued, $all_lanes
  %has_room = icmp ne i32 %room, 0
  br i1 %has_room, label %exchange, label %recover
exchange:
  %arriving_lane = call i32 @llvm.cttz.i32(i32 %arriving, i1 true)
  %leaving_lane = call i32 @llvm.cttz.i32(i32 %room, i1 true)
  call void @swap_lanes(ptr %buffers, ptr %shared, ptr %temporary, ptr %group, i32 %arriving_lane, ptr %other_group, i32 %leaving_lane)
  call void @swap_phases(ptr %active_phases, i32 %arriving_lane, ptr %waiting_phases, i32 %leaving_lane)
  br label %test_recover
recover:
  %recovered = call i64 @recover(ptr %buffers, ptr %shared, ptr %temporary, ptr %other_group, i32 %queued)
  call void @set_phases(ptr %waiting_phases, i32 %queued, i64 %recovered)
  br label %test_recover

test_done:
  %done = call i32 @get_lanes(ptr %active_phases, i64 48)
  %is_done = icmp ne i32 %done, 0
  br i1 %is_done, label %finish, label %test_end
finish:
  call i64 @finish(ptr %buffers, ptr %shared, ptr %temporary, ptr %group, i32 %done)
  call void @set_phases(ptr %active_phases, i32 %done, i64 0)
  br label %write
write:
  %unwritten = phi i32 [%done, %finish], [%still_unwritten, %write]
  %done_lane = call i32 @llvm.cttz.i32(i32 %unwritten, i1 true)
  %done_index_field = getelementptr i32, ptr %group, i32 %done_lane
  %done_index = load i32, ptr %done_index_field
  call void @write_outputs(ptr %buffers, ptr %shared, ptr %temporary, ptr %group, i32 %done_lane, i32 %done_index)
  %still_unwritten = call i32 @clear_lowest_bit(i32 %unwritten)
  %is_written = icmp eq i32 %still_unwritten, 0
  br i1 %is_written, label %test_end, label %write

; When the batch and the active group are empty, the waiting group recovers and becomes active.
test_end:
  %remaining = load i64, ptr %active_phases
  %is_empty = icmp eq i64 %remaining, 0
  %is_draining = and i1 %is_empty, %is_exhausted
  br i1 %is_draining, label %drain, label %cycle
drain:
  %is_queued = icmp ne i32 %queued, 0
  br i1 %is_queued, label %recover, label %test_waiting
test_waiting:
  %resumed = load i64, ptr %waiting_phases
  %has_resumed = icmp ne i64 %resumed, 0
  br i1 %has_resumed, label %resume, label %return
resume:
  store ptr %other_group, ptr %active
  store ptr %group, ptr %waiting
  store i64 %resumed, ptr %active_phases
  store i64 0, ptr %waiting_phases
  br label %cycle
return:
  ret void
}

define internal i32 @get_lanes(ptr %phases, i64 %shift) alwaysinline {
  %fields = load i64, ptr %phases
  %shifted = lshr i64 %fields, %shift
  %field = trunc i64 %shifted to i16
  %lanes = zext i16 %field to i32
  ret i32 %lanes
}

define internal i32 @get_occupied_lanes(ptr %phases) alwaysinline {
  %step = call i32 @get_lanes(ptr %phases, i64 0)
  %check = call i32 @get_lanes(ptr %phases, i64 16)
  %recover = call i32 @get_lanes(ptr %phases, i64 32)
  %done = call i32 @get_lanes(ptr %phases, i64 48)
  %frequent = or i32 %step, %check
  %others = or i32 %recover, %done
  %lanes = or i32 %frequent, %others
  ret i32 %lanes
}

define internal void @set_phases(ptr %phases, i32 %lanes, i64 %new) alwaysinline {
  %field = zext i32 %lanes to i64
  %replaced = mul i64 %field, u0x0001000100010001
  %unchanged = xor i64 %replaced, -1
  %old = load i64, ptr %phases
  %kept = and i64 %old, %unchanged
  %merged = or i64 %kept, %new
  store i64 %merged, ptr %phases
  ret void
}

define internal void @swap_phases(ptr %first, i32 %first_lane, ptr %second, i32 %second_lane) alwaysinline {
  %first_shift = zext i32 %first_lane to i64
  %second_shift = zext i32 %second_lane to i64
  %first_fields = load i64, ptr %first
  %second_fields = load i64, ptr %second
  %first_aligned = lshr i64 %first_fields, %first_shift
  %second_aligned = lshr i64 %second_fields, %second_shift
  %differences = xor i64 %first_aligned, %second_aligned
  %difference = and i64 %differences, u0x0001000100010001
  %first_change = shl i64 %difference, %first_shift
  %second_change = shl i64 %difference, %second_shift
  %first_result = xor i64 %first_fields, %first_change
  %second_result = xor i64 %second_fields, %second_change
  store i64 %first_result, ptr %first
  store i64 %second_result, ptr %second
  ret void
}

define internal i32 @clear_lowest_bit(i32 %bits) alwaysinline {
  %below = sub i32 %bits, 1
  %rest = and i32 %bits, %below
  ret i32 %rest
}

declare i32 @llvm.cttz.i32(i32, i1)
declare i32 @llvm.ctpop.i32(i32)
