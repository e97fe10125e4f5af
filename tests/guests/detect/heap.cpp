/* Heap errors in C++. */
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "cases.h"

#pragma GCC diagnostic ignored "-Wuse-after-free"

/* Its count lies beyond the two words that the allocator writes to a freed block. */
struct Record {
    long header[2] = {};
    long count = 1;
};

SEPARATE void new_array_past_end(bool bug) {
    short *numbers = new short[opaque(5)];
    numbers[opaque(bug ? 5 : 4)] = 1; // FINDS heap-overflow new_array_past_end
    escape(numbers);
    delete[] numbers;
}

SEPARATE void vector_past_end(bool bug) {
    std::vector<int> numbers(opaque(9), 1);
    use(numbers[opaque(bug ? 9 : 8)]); // FINDS heap-overflow vector_past_end
}

SEPARATE void aligned_new_past_end(bool bug) {
    struct alignas(64) Line {
        char bytes[64];
    };
    auto line = std::make_unique<Line>();
    char *bytes = opaque(line->bytes);
    use(bytes[opaque(bug ? 64 : 63)]); // FINDS heap-overflow aligned_new_past_end
}

SEPARATE void wrong_downcast(bool bug) {
    struct Base {
        int first = 1;
    };
    struct Derived : Base {
        int second = 2;
    };
    Base *object = opaque(bug ? new Base : new Derived);
    static_cast<Derived *>(object)->second = 3; // FINDS heap-overflow wrong_downcast
    escape(object);
    if (bug) delete object;
    else delete static_cast<Derived *>(object);
}

SEPARATE void invalidated_iterator(bool bug) {
    std::vector<int> numbers(opaque(8), 1);
    auto sixth = numbers.begin() + 5;
    numbers.push_back(2);
    if (!bug) sixth = numbers.begin() + 5;
    use(*sixth); // FINDS use-after-free invalidated_iterator
}

SEPARATE void dangling_string_view(bool bug) {
    auto make = [] { return std::string(opaque("too long to be kept inside the object")); };
    std::string owner;
    std::string_view view;
    if (bug) view = make();
    else view = owner = make();
    use(view[opaque(20)]); // FINDS use-after-free dangling_string_view
}

SEPARATE void erased_map_entry(bool bug) {
    std::map<int, long> counts{{1, 10}, {2, 20}};
    long *count = opaque(&counts[1]);
    counts.erase(bug ? 1 : 2);
    use(counts.size());
    *count = 11; // FINDS use-after-free erased_map_entry
    escape(count);
}

SEPARATE void reset_by_other_thread(bool bug) {
    auto owner = std::make_shared<Record>();
    Record *record = opaque(owner.get());
    std::shared_ptr<Record> second_owner = bug ? nullptr : owner;
    std::thread([&] { owner.reset(); }).join();
    use(record->count); // FINDS use-after-free reset_by_other_thread
}

SEPARATE void double_delete(bool bug) {
    Record *record = new Record;
    delete opaque(record);
    delete opaque(bug ? record : nullptr); // FINDS invalid-free double_delete
    barrier();
}

SEPARATE void new_then_free(bool bug) {
    void *block = bug ? new long : malloc(sizeof(long));
    free(opaque(static_cast<long *>(block))); // FINDS invalid-free new_then_free
    barrier();
}

SEPARATE void malloc_then_delete(bool bug) {
    long *number = bug ? static_cast<long *>(malloc(sizeof(long))) : new long;
    delete opaque(number); // FINDS invalid-free malloc_then_delete
    barrier();
}

SEPARATE void new_array_then_delete(bool bug) {
    int *numbers = bug ? new int[opaque(6)] : new int;
    delete opaque(numbers); // FINDS invalid-free new_array_then_delete
    barrier();
}

static const struct test_case cases[] = {
    CASE(new_array_past_end),
    CASE(vector_past_end),
    CASE(aligned_new_past_end),
    CASE(wrong_downcast),
    CASE(invalidated_iterator),
    CASE(dangling_string_view),
    CASE(erased_map_entry),
    CASE(reset_by_other_thread),
    CASE(double_delete),
    CASE(new_then_free),
    CASE(malloc_then_delete),
    CASE(new_array_then_delete),
};

int main(int argc, char **argv) { return RUN_CASES(argc, argv, cases); }
