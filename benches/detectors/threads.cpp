// Sound work with the STL and threads: a queue of tasks, futures, shared pointers and a shared map.
#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <iostream>
#include <map>
#include <memory>
#include <shared_mutex>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

class Pool {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::packaged_task<size_t()>> tasks;
    bool is_closing = false;
    std::vector<std::thread> threads;

    void work() {
        for (;;) {
            std::unique_lock lock(mutex);
            changed.wait(lock, [&] { return is_closing || !tasks.empty(); });
            if (tasks.empty()) return;
            auto task = std::move(tasks.front());
            tasks.pop_front();
            lock.unlock();
            task();
        }
    }

public:
    explicit Pool(int count) {
        while (count--) threads.emplace_back(&Pool::work, this);
    }

    ~Pool() {
        std::unique_lock lock(mutex);
        is_closing = true;
        lock.unlock();
        changed.notify_all();
        for (auto &thread : threads) thread.join();
    }

    std::future<size_t> add(std::function<size_t()> function) {
        std::lock_guard lock(mutex);
        changed.notify_one();
        return tasks.emplace_back(std::move(function)).get_future();
    }
};

int main(int, char **argv) {
    std::shared_mutex mutex;
    std::map<std::string, int> counts;
    std::atomic<size_t> done{0};
    std::vector<std::future<size_t>> results;
    Pool pool(4);
    for (int task = 0; task < std::stoi(argv[1]); task++) {
        auto words = std::make_shared<std::vector<std::string>>();
        results.push_back(pool.add([&, task, words] {
            for (int number = 0; number < 2000; number++) {
                std::ostringstream word;
                word << "a word with the number " << (number * 7919 + task) % 3001;
                words->push_back(word.str());
            }
            std::sort(words->begin(), words->end());
            if (words->front() > words->back()) throw std::logic_error("unsorted");
            for (const auto &word : *words) {
                std::unique_lock lock(mutex);
                counts[word]++;
            }
            done++;
            std::shared_lock lock(mutex);
            return counts.count(words->front());
        }));
    }
    size_t total = 0;
    for (auto &result : results) total += result.get();
    std::cout << total << ' ' << done << '\n';
}
