; The thread pool's native half. `pool.py` owns the memory and declares the same layout.
;
; One job is open at a time, while `epoch` is odd. A worker registers in `inside` and then looks
; at `epoch` again, so the caller need wait only for workers that really joined.
;
; The work is cut into homes. A thread starts in the same one every time, where its caches may
; still hold the last launch's data, and then helps in the others. It claims ranges by moving a
; home's `next`, each a share of what is left. The caller goes through the homes in order, so
; the earliest unfinished range is always running or about to.

%Worker = type { i64, ptr, i64 }       ; asleep, the lock it sleeps on, its number from 1
%Home = type { [14 x i64], i64, i64 }  ; a gap that keeps homes on different lines, next, end
%Pool = type {
  i64, i64, i64, i64,  ; 0 busy, 1 epoch, 2 inside, 3 homes in use
  ptr, ptr, i64,       ; 4 kernel, 5 arguments, 6 grain
  i64, ptr, i64,       ; 7 fault lock, 8 fault, 9 where that fault's range began
  i64, ptr, i64,       ; 10 worker count, 11 workers, 12 spins before sleeping
  ptr, ptr, ptr, ptr,  ; 13 acquire, 14 release, 15 yield, 16 free
  [32 x %Home]         ; 17 homes
}

declare i64 @llvm.smax.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)

define internal ptr @function(ptr %pool, i64 %number) {
  %at = getelementptr ptr, ptr %pool, i64 %number
  %function = load ptr, ptr %at
  ret ptr %function
}

; Keep the fault from the earliest range, so that a launch always reports the same one.
define internal void @report(ptr %pool, ptr %record, i64 %begin) {
entry:
  %lock = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %fault.at = getelementptr %Pool, ptr %pool, i32 0, i32 8
  %first.at = getelementptr %Pool, ptr %pool, i32 0, i32 9
  br label %take
take:
  %held = atomicrmw xchg ptr %lock, i64 1 acquire
  %free = icmp eq i64 %held, 0
  br i1 %free, label %compare, label %take
compare:
  %old = load ptr, ptr %fault.at
  %first = load i64, ptr %first.at
  %earlier = icmp slt i64 %begin, %first
  %kept = select i1 %earlier, ptr %record, ptr %old
  %lost = select i1 %earlier, ptr %old, ptr %record
  %least = call i64 @llvm.smin.i64(i64 %begin, i64 %first)
  store ptr %kept, ptr %fault.at
  store i64 %least, ptr %first.at
  store atomic i64 0, ptr %lock release, align 8
  %address = ptrtoint ptr %lost to i64
  %allocated = icmp ugt i64 %address, 2  ; not NO_MEMORY or STOPPED
  br i1 %allocated, label %drop, label %done
drop:
  %release = call ptr @function(ptr %pool, i64 16)
  call void %release(ptr %lost)
  br label %done
done:
  ret void
}

define internal void @work_in(ptr %pool, i64 %home, i64 %divisor) {
entry:
  %next = getelementptr %Pool, ptr %pool, i32 0, i32 17, i64 %home, i32 1
  %total.at = getelementptr %Pool, ptr %pool, i32 0, i32 17, i64 %home, i32 2
  %kernel = call ptr @function(ptr %pool, i64 4)
  %arguments = call ptr @function(ptr %pool, i64 5)
  %total = load i64, ptr %total.at
  %grain.at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %grain = load i64, ptr %grain.at
  %portion = mul i64 %divisor, %grain
  br label %look
look:
  %begin = load atomic i64, ptr %next monotonic, align 8
  %left = sub i64 %total, %begin
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %done
claim:
  %share = udiv i64 %left, %portion
  %grains = call i64 @llvm.smax.i64(i64 %share, i64 1)
  %size = mul i64 %grains, %grain
  %far = add i64 %begin, %size
  %end = call i64 @llvm.smin.i64(i64 %far, i64 %total)
  %pair = cmpxchg ptr %next, i64 %begin, i64 %end monotonic monotonic
  %won = extractvalue { i64, i1 } %pair, 1
  br i1 %won, label %run, label %look
run:
  %record = call ptr %kernel(ptr %arguments, i64 %begin, i64 %end)
  %fine = icmp eq ptr %record, null
  br i1 %fine, label %look, label %faulted
faulted:
  call void @report(ptr %pool, ptr %record, i64 %begin)
  br label %look
done:
  ret void
}

define internal void @work(ptr %pool, i64 %number) {
entry:
  %homes.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %homes = load i64, ptr %homes.at
  %count.at = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %count = load i64, ptr %count.at
  %others = udiv i64 %count, %homes
  %sharers = add i64 %others, 1
  %divisor = mul i64 %sharers, 4
  %last = add i64 %number, %homes
  br label %visit
visit:
  %k = phi i64 [ %number, %entry ], [ %following, %visit ]
  %home = urem i64 %k, %homes
  call void @work_in(ptr %pool, i64 %home, i64 %divisor)
  %following = add i64 %k, 1
  %more = icmp slt i64 %following, %last
  br i1 %more, label %visit, label %done
done:
  ret void
}

; One home for each of `threads`, up to the most there are. Their lengths differ by a grain at most.
define internal void @divide(ptr %pool, i64 %total, i64 %grain, i64 %grains, i64 %threads) {
entry:
  %homes = call i64 @llvm.smin.i64(i64 %threads, i64 32)
  %homes.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  store i64 %homes, ptr %homes.at
  %each = udiv i64 %grains, %homes
  %spare = urem i64 %grains, %homes
  br label %cut
cut:
  %k = phi i64 [ 0, %entry ], [ %following, %cut ]
  %begin = phi i64 [ 0, %entry ], [ %end, %cut ]
  %longer = icmp slt i64 %k, %spare
  %extra = zext i1 %longer to i64
  %own = add i64 %each, %extra
  %size = mul i64 %own, %grain
  %far = add i64 %begin, %size
  %end = call i64 @llvm.smin.i64(i64 %far, i64 %total)
  %next.at = getelementptr %Pool, ptr %pool, i32 0, i32 17, i64 %k, i32 1
  store i64 %begin, ptr %next.at
  %end.at = getelementptr %Pool, ptr %pool, i32 0, i32 17, i64 %k, i32 2
  store i64 %end, ptr %end.at
  %following = add i64 %k, 1
  %more = icmp slt i64 %following, %homes
  br i1 %more, label %cut, label %done
done:
  ret void
}

define ptr @share(ptr %pool, ptr %kernel, ptr %arguments, i64 %total, i64 %grain) {
entry:
  %taken = atomicrmw xchg ptr %pool, i64 1 acquire
  %idle = icmp eq i64 %taken, 0
  br i1 %idle, label %open, label %alone
alone:
  %own = call ptr %kernel(ptr %arguments, i64 0, i64 %total)
  ret ptr %own
open:
  %epoch = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %inside = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %kernel.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  store ptr %kernel, ptr %kernel.at
  %arguments.at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  store ptr %arguments, ptr %arguments.at
  %grain.at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  store i64 %grain, ptr %grain.at
  %fault.at = getelementptr %Pool, ptr %pool, i32 0, i32 8
  store ptr null, ptr %fault.at
  %first.at = getelementptr %Pool, ptr %pool, i32 0, i32 9
  store i64 %total, ptr %first.at
  %count.at = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %all = load i64, ptr %count.at
  %last = sub i64 %total, 1
  %useful = udiv i64 %last, %grain
  %count = call i64 @llvm.smin.i64(i64 %all, i64 %useful)
  %grains = add i64 %useful, 1
  %threads = add i64 %count, 1
  call void @divide(ptr %pool, i64 %total, i64 %grain, i64 %grains, i64 %threads)
  %opened = atomicrmw add ptr %epoch, i64 1 seq_cst
  %workers = call ptr @function(ptr %pool, i64 11)
  br label %rouse
rouse:
  %k = phi i64 [ 0, %open ], [ %following, %check ], [ %following, %wake ]
  %more = icmp slt i64 %k, %count
  br i1 %more, label %check, label %take_part
check:
  %following = add i64 %k, 1
  %worker = getelementptr %Worker, ptr %workers, i64 %k
  %asleep = atomicrmw xchg ptr %worker, i64 0 seq_cst
  %awake = icmp eq i64 %asleep, 0
  br i1 %awake, label %rouse, label %wake
wake:
  %lock = call ptr @function(ptr %worker, i64 1)
  %release = call ptr @function(ptr %pool, i64 14)
  call void %release(ptr %lock)
  br label %rouse
take_part:
  call void @work(ptr %pool, i64 0)
  %closed = atomicrmw add ptr %epoch, i64 1 seq_cst
  br label %wait
wait:
  %working = load atomic i64, ptr %inside seq_cst, align 8
  %finished = icmp eq i64 %working, 0
  br i1 %finished, label %done, label %pause
pause:
  %yield = call ptr @function(ptr %pool, i64 15)
  call void %yield()
  br label %wait
done:
  %fault = load ptr, ptr %fault.at
  store atomic i64 0, ptr %pool release, align 8
  ret ptr %fault
}

define void @serve(ptr %pool, ptr %worker) {
entry:
  %epoch = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %inside = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %spins.at = getelementptr %Pool, ptr %pool, i32 0, i32 12
  %spins = load i64, ptr %spins.at
  %number.at = getelementptr %Worker, ptr %worker, i32 0, i32 2
  %number = load i64, ptr %number.at
  br label %look
look:
  %seen = phi i64 [ 0, %entry ], [ %now, %leave ], [ %seen, %spin ], [ %seen, %sleep ], [ %seen, %retract ]
  %left = phi i64 [ %spins, %entry ], [ %spins, %leave ], [ %fewer, %spin ], [ %spins, %sleep ], [ %spins, %retract ]
  %now = load atomic i64, ptr %epoch seq_cst, align 8
  %open = trunc i64 %now to i1
  %new = icmp ne i64 %now, %seen
  %wanted = and i1 %open, %new
  br i1 %wanted, label %join, label %idle
join:
  %entered = atomicrmw add ptr %inside, i64 1 seq_cst
  %again = load atomic i64, ptr %epoch seq_cst, align 8
  %still = icmp eq i64 %again, %now
  br i1 %still, label %help, label %leave
help:
  call void @work(ptr %pool, i64 %number)
  br label %leave
leave:
  %gone = atomicrmw sub ptr %inside, i64 1 seq_cst
  br label %look
idle:
  %patient = icmp sgt i64 %left, 0
  br i1 %patient, label %spin, label %announce
spin:
  %fewer = sub i64 %left, 1
  %yield = call ptr @function(ptr %pool, i64 15)
  call void %yield()
  br label %look
announce:
  store atomic i64 1, ptr %worker seq_cst, align 8
  %latest = load atomic i64, ptr %epoch seq_cst, align 8
  %quiet = icmp eq i64 %latest, %now
  br i1 %quiet, label %sleep, label %retract
retract:
  ; If a caller has taken the announcement, its release is on the way and must be consumed.
  %mine = atomicrmw xchg ptr %worker, i64 0 seq_cst
  %untouched = icmp ne i64 %mine, 0
  br i1 %untouched, label %look, label %sleep
sleep:
  %lock = call ptr @function(ptr %worker, i64 1)
  %acquire = call ptr @function(ptr %pool, i64 13)
  %acquired = call i32 %acquire(ptr %lock, i32 1)
  br label %look
}
