; XLA's FFI handler for all CPU kernels. The types follow xla/ffi/api/c_api.h, a stable ABI.

%Version = type { i64, ptr, i32, i32 }
%Values = type { i64, ptr, i64, ptr, ptr }
%Attributes = type { i64, ptr, i64, ptr, ptr, ptr }
%CallFrame = type { i64, ptr, ptr, ptr, i32, %Values, %Values, %Attributes, ptr }
%Buffer = type { i64, ptr, i32, ptr, i64, ptr }
%Metadata = type { i64, %Version, i32, i64 }
%MetadataExtension = type { i64, i32, ptr, ptr }
%Api = type { i64, ptr, %Version, ptr, [19 x ptr] }
; The arguments of an API function: its size, an extension, then up to four fields.
%Request = type { i64, ptr, i64, i64, i64, i64 }

; The start of a call's scratch buffer. The next batch index has a cache line of its own. Then come
; the entry point, the API, the future, the started and the unfinished workers, and the buffers.
%Job = type { [8 x i64], ptr, ptr, ptr, i64, i64, [3 x i64], [0 x ptr] }

@type_id = global i64 0
@type_info = global { i64, ptr, ptr } { i64 24, ptr null, ptr @release_instance }
@load_failure = private constant [29 x i8] c"jopt failed to load a kernel\00"

; From the text and its length to the instance, which stays null if loading fails.
declare void @load_kernel(ptr, i64, ptr)

define internal void @release_instance(ptr %instance) {
  %flag = getelementptr { ptr, i64 }, ptr %instance, i32 0, i32 1
  store atomic i64 1, ptr %flag release, align 8
  ret void
}

; Call function `number` of the API with `count` fields. `request` holds them afterwards.
define internal ptr @call_api(ptr %api, i32 %number, ptr %request, i64 %count, ptr %a, ptr %b, ptr %c, ptr %d) {
  %field_bytes = mul i64 %count, 8
  %size = add i64 %field_bytes, 16
  %with_size = insertvalue { i64, [5 x ptr] } zeroinitializer, i64 %size, 0
  %with_a = insertvalue { i64, [5 x ptr] } %with_size, ptr %a, 1, 1
  %with_b = insertvalue { i64, [5 x ptr] } %with_a, ptr %b, 1, 2
  %with_c = insertvalue { i64, [5 x ptr] } %with_b, ptr %c, 1, 3
  %with_d = insertvalue { i64, [5 x ptr] } %with_c, ptr %d, 1, 4
  store { i64, [5 x ptr] } %with_d, ptr %request
  %entry = getelementptr %Api, ptr %api, i32 0, i32 4, i32 %number
  %function = load ptr, ptr %entry
  %error = call ptr %function(ptr %request)
  ret ptr %error
}

; XLA asks for the metadata by calling a handler with an extension. Returns whether it did.
define internal i1 @answer_metadata_query(ptr %frame) {
  %extension_field = getelementptr %CallFrame, ptr %frame, i32 0, i32 1
  %extension = load ptr, ptr %extension_field
  %is_query = icmp ne ptr %extension, null
  br i1 %is_query, label %answer, label %return
answer:
  %metadata_field = getelementptr %MetadataExtension, ptr %extension, i32 0, i32 3
  %metadata = load ptr, ptr %metadata_field
  %version = getelementptr %Metadata, ptr %metadata, i32 0, i32 1
  store %Version { i64 24, ptr null, i32 0, i32 $minor_version }, ptr %version
  %traits = getelementptr %Metadata, ptr %metadata, i32 0, i32 2
  store i32 0, ptr %traits
  br label %return
return:
  ret i1 %is_query
}

; When an executable is created, load the object code in the call's only attribute.
define ptr @instantiate(ptr %frame) {
  %request = alloca %Request
  %is_query = call i1 @answer_metadata_query(ptr %frame)
  br i1 %is_query, label %answered, label %load
answered:
  ret ptr null
load:
  %fields = load %CallFrame, ptr %frame
  %api = extractvalue %CallFrame %fields, 2
  %context = extractvalue %CallFrame %fields, 3
  %attributes = extractvalue %CallFrame %fields, 7, 5
  %span_pointer = load ptr, ptr %attributes
  %span = load { ptr, i64 }, ptr %span_pointer
  %text = extractvalue { ptr, i64 } %span, 0
  %length = extractvalue { ptr, i64 } %span, 1
  store ptr null, ptr %request
  call void @load_kernel(ptr %text, i64 %length, ptr %request)
  %instance = load ptr, ptr %request
  %is_loaded = icmp ne ptr %instance, null
  br i1 %is_loaded, label %keep, label %fail
keep:
  %error = call ptr @call_api(ptr %api, i32 $State_Set, ptr %request, i64 4, ptr %context, ptr null, ptr @type_id, ptr %instance)
  ret ptr %error
fail:
  %internal = inttoptr i64 13 to ptr
  %failure = call ptr @call_api(ptr %api, i32 $Error_Create, ptr %request, i64 2, ptr @load_failure, ptr %internal, ptr null, ptr null)
  ret ptr %failure
}

; Append the data pointers of the operands or the results to a table. Returns the table's end.
define internal ptr @collect_buffers(%Values %values, ptr %table) {
entry:
  %count = extractvalue %Values %values, 2
  %buffers = extractvalue %Values %values, 4
  br label %copy
copy:
  %position = phi i64 [0, %entry], [%next, %copy]
  %source = getelementptr ptr, ptr %buffers, i64 %position
  %data = call ptr @get_data(ptr %source)
  %target = getelementptr ptr, ptr %table, i64 %position
  store ptr %data, ptr %target
  %next = add i64 %position, 1
  %is_unfinished = icmp slt i64 %next, %count
  br i1 %is_unfinished, label %copy, label %return
return:
  %end = getelementptr ptr, ptr %table, i64 %count
  ret ptr %end
}

define internal ptr @get_data(ptr %entry) {
  %buffer = load ptr, ptr %entry
  %data_field = getelementptr %Buffer, ptr %buffer, i32 0, i32 3
  %data = load ptr, ptr %data_field
  ret ptr %data
}

; One worker. The last to finish completes the future, so no thread ever blocks.
define internal void @run_task(ptr %job) {
  %request = alloca %Request
  %run_field = getelementptr %Job, ptr %job, i32 0, i32 1
  %api_field = getelementptr %Job, ptr %job, i32 0, i32 2
  %future_field = getelementptr %Job, ptr %job, i32 0, i32 3
  %started_field = getelementptr %Job, ptr %job, i32 0, i32 4
  %unfinished_field = getelementptr %Job, ptr %job, i32 0, i32 5
  %run = load ptr, ptr %run_field
  %api = load ptr, ptr %api_field
  %future = load ptr, ptr %future_field
  %worker = atomicrmw add ptr %started_field, i64 1 monotonic
  call void %run(ptr %job, i64 %worker)
  %unfinished = atomicrmw sub ptr %unfinished_field, i64 1 acq_rel
  %is_last = icmp eq i64 %unfinished, 1
  br i1 %is_last, label %complete, label %return
complete:
  call ptr @call_api(ptr %api, i32 $Future_SetAvailable, ptr %request, i64 1, ptr %future, ptr null, ptr null, ptr null)
  br label %return
return:
  ret void
}

; Operand 0 holds the number of workers at position 1. The last result is the scratch buffer.
define ptr @execute(ptr %frame) {
entry:
  %request = alloca %Request
  %is_query = call i1 @answer_metadata_query(ptr %frame)
  br i1 %is_query, label %succeed, label %find_kernel
find_kernel:
  %fields = load %CallFrame, ptr %frame
  %api = extractvalue %CallFrame %fields, 2
  %context = extractvalue %CallFrame %fields, 3
  %state_error = call ptr @call_api(ptr %api, i32 $State_Get, ptr %request, i64 4, ptr %context, ptr null, ptr @type_id, ptr null)
  %has_state = icmp eq ptr %state_error, null
  br i1 %has_state, label %create_job, label %fail
fail:
  ret ptr %state_error
create_job:
  %instance_field = getelementptr %Request, ptr %request, i32 0, i32 5
  %instance = load ptr, ptr %instance_field
  %run = load ptr, ptr %instance
  %operands = extractvalue %CallFrame %fields, 5
  %results = extractvalue %CallFrame %fields, 6
  %result_count = extractvalue %Values %results, 2
  %result_buffers = extractvalue %Values %results, 4
  %results_end = getelementptr ptr, ptr %result_buffers, i64 %result_count
  %last_result = getelementptr ptr, ptr %results_end, i64 -1
  %job = call ptr @get_data(ptr %last_result)
  store i64 0, ptr %job
  %table = getelementptr %Job, ptr %job, i32 0, i32 7
  %operands_end = call ptr @collect_buffers(%Values %operands, ptr %table)
  call ptr @collect_buffers(%Values %results, ptr %operands_end)
  %settings = load ptr, ptr %table
  %worker_count_field = getelementptr i32, ptr %settings, i64 1
  %worker_count32 = load i32, ptr %worker_count_field
  %worker_count = zext i32 %worker_count32 to i64
  %is_parallel = icmp ugt i64 %worker_count, 1
  br i1 %is_parallel, label %create_future, label %run_alone
run_alone:
  call void %run(ptr %job, i64 0)
  br label %succeed
create_future:
  call ptr @call_api(ptr %api, i32 $Future_Create, ptr %request, i64 1, ptr null, ptr null, ptr null, ptr null)
  %created_field = getelementptr %Request, ptr %request, i32 0, i32 2
  %future = load ptr, ptr %created_field
  %frame_future = getelementptr %CallFrame, ptr %frame, i32 0, i32 8
  store ptr %future, ptr %frame_future
  %with_run = insertvalue { ptr, ptr, ptr, i64, i64 } zeroinitializer, ptr %run, 0
  %with_api = insertvalue { ptr, ptr, ptr, i64, i64 } %with_run, ptr %api, 1
  %with_future = insertvalue { ptr, ptr, ptr, i64, i64 } %with_api, ptr %future, 2
  %with_count = insertvalue { ptr, ptr, ptr, i64, i64 } %with_future, i64 %worker_count, 4
  %run_field = getelementptr %Job, ptr %job, i32 0, i32 1
  store { ptr, ptr, ptr, i64, i64 } %with_count, ptr %run_field
  br label %schedule
schedule:
  %scheduled = phi i64 [1, %create_future], [%next, %test_end]
  %pool_error = call ptr @call_api(ptr %api, i32 $ThreadPool_Schedule, ptr %request, i64 3, ptr %context, ptr @run_task, ptr %job, ptr null)
  %is_scheduled = icmp eq ptr %pool_error, null
  br i1 %is_scheduled, label %test_end, label %run_inline
; XLA has no thread pool when it is configured to use one thread.
run_inline:
  call ptr @call_api(ptr %api, i32 $Error_Destroy, ptr %request, i64 1, ptr %pool_error, ptr null, ptr null, ptr null)
  call void @run_task(ptr %job)
  br label %test_end
test_end:
  %next = add i64 %scheduled, 1
  %has_more = icmp ult i64 %next, %worker_count
  br i1 %has_more, label %schedule, label %take_part
take_part:
  call void @run_task(ptr %job)
  br label %succeed
succeed:
  ret ptr null
}
