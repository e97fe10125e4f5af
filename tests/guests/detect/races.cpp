/* Data races in C++. Nothing in the program orders a racing pair, whichever of the two runs
 * first. */
#include <atomic>
#include <condition_variable>
#include <future>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <thread>
#include <vector>

#include "cases.h"

template <class First, class Second> static void in_threads(First first, Second second) {
    std::thread one(std::move(first)), other(std::move(second));
    one.join();
    other.join();
}

SEPARATE void deferred_lock(bool bug) {
    std::mutex mutex;
    std::vector<long> totals(4);
    auto add = [&] {
        std::unique_lock lock(mutex, std::defer_lock);
        if (!bug) lock.lock();
        totals[2] += 1; // FINDS data-race deferred_lock
    };
    in_threads(add, add);
}

SEPARATE void write_under_shared_lock(bool bug) {
    std::shared_mutex mutex;
    long data = 0;
    auto reader = [&] {
        std::shared_lock lock(mutex);
        use(data); // FINDS data-race write_under_shared_lock
    };
    auto writer = [&] {
        bug ? mutex.lock_shared() : mutex.lock();
        data = 1; // FINDS data-race write_under_shared_lock
        bug ? mutex.unlock_shared() : mutex.unlock();
    };
    in_threads(reader, writer);
}

/* The wait only times out: with the bug, nobody notifies it. */
SEPARATE void timed_out_wait(bool bug) {
    std::mutex mutex;
    std::condition_variable changed;
    bool ready = false;
    long data = 0;
    auto consumer = [&] {
        std::unique_lock lock(mutex);
        if (bug) changed.wait_for(lock, std::chrono::milliseconds(2));
        else changed.wait(lock, [&] { return ready; });
        use(data); // FINDS data-race timed_out_wait
    };
    auto producer = [&] {
        data = 1; // FINDS data-race timed_out_wait
        if (bug) return;
        std::lock_guard lock(mutex);
        ready = true;
        changed.notify_one();
    };
    in_threads(consumer, producer);
}

/* On x86 the release and the acquire are plain moves. */
SEPARATE void published_too_early(bool bug) {
    auto message = std::make_unique<long>(0);
    std::atomic<long *> mailbox = nullptr;
    auto consumer = [&] {
        long *received;
        while (!(received = mailbox.load(std::memory_order_acquire))) std::this_thread::yield();
        use(*received); // FINDS data-race published_too_early
    };
    auto producer = [&] {
        if (bug) mailbox.store(message.get(), std::memory_order_release);
        *message = 1; // FINDS data-race published_too_early
        if (!bug) mailbox.store(message.get(), std::memory_order_release);
    };
    in_threads(consumer, producer);
}

SEPARATE void unawaited_seq_cst_flag(bool bug) {
    std::atomic<bool> done = false;
    long data = 0;
    auto consumer = [&] {
        while (!bug && !done) std::this_thread::yield();
        data += 2; // FINDS data-race unawaited_seq_cst_flag
    };
    auto producer = [&] {
        data += 1; // FINDS data-race unawaited_seq_cst_flag
        done = true;
    };
    in_threads(consumer, producer);
}

SEPARATE long compute() { return 42; }

SEPARATE long cached_by_hand() {
    static long cached;
    return cached ? cached : cached = compute(); // FINDS data-race lazy_initialisation
}

SEPARATE long cached_by_compiler() {
    static long cached = compute();
    return cached;
}

SEPARATE void lazy_initialisation(bool bug) {
    auto get = [&] { escape(bug ? cached_by_hand() : cached_by_compiler()); };
    in_threads(get, get);
}

/* The count of owners orders each thread's write before the destructor, but not the two writes. */
SEPARATE void shared_ptr_contents(bool bug) {
    struct Slots {
        long values[2] = {};
        ~Slots() { escape(values[0] + values[1]); }
    };
    auto writer = [](std::shared_ptr<Slots> slots, int index) {
        return [slots = std::move(slots), index] {
            slots->values[index] = 1; // FINDS data-race shared_ptr_contents
        };
    };
    auto slots = std::make_shared<Slots>();
    auto first = writer(slots, 0);
    auto second = writer(std::move(slots), bug ? 0 : 1);
    in_threads(std::move(first), std::move(second));
}

SEPARATE void promise_kept_early(bool bug) {
    std::promise<void> promise;
    std::future<void> future = promise.get_future();
    long data = 0;
    auto consumer = [&] {
        future.wait();
        use(data); // FINDS data-race promise_kept_early
    };
    auto producer = [&] {
        if (bug) promise.set_value();
        data = 1; // FINDS data-race promise_kept_early
        if (!bug) promise.set_value();
    };
    in_threads(consumer, producer);
}

static const struct test_case cases[] = {
    CASE(deferred_lock),
    CASE(write_under_shared_lock),
    CASE(timed_out_wait),
    CASE(published_too_early),
    CASE(unawaited_seq_cst_flag),
    CASE(lazy_initialisation),
    CASE(shared_ptr_contents),
    CASE(promise_kept_early),
};

int main(int argc, char **argv) { return RUN_CASES(argc, argv, cases); }
