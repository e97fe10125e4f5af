/* Leaks in C++. */
#include <memory>
#include <stdexcept>
#include <vector>

#include "cases.h"

/* The twin's array is reachable through a global, which points past the array's hidden count. */
SEPARATE void lost_new_array(bool bug) {
    struct Item {
        long value = 0;
        ~Item() { escape(value); }
    };
    static Item *kept;
    Item *items = new Item[opaque(5)]; // FINDS leak lost_new_array
    escape(items);
    if (!bug) kept = items;
    escape(&kept);
}

SEPARATE void shared_ptr_cycle(bool bug) {
    struct Node {
        std::shared_ptr<Node> strong;
        std::weak_ptr<Node> weak;
    };
    std::shared_ptr<Node> nodes[2];
    for (auto &node : nodes) {
        node = std::make_shared<Node>(); // FINDS leak shared_ptr_cycle
    }
    nodes[0]->strong = nodes[1];
    if (bug) nodes[1]->strong = nodes[0];
    else nodes[1]->weak = nodes[0];
    escape(nodes);
}

SEPARATE void fail() { throw std::runtime_error("failed"); }

SEPARATE void exception_skips_delete(bool bug) {
    try {
        long *numbers = new long[4]; // FINDS leak exception_skips_delete
        std::unique_ptr<long[]> guard(bug ? nullptr : numbers);
        escape(numbers);
        fail();
        if (!guard) delete[] numbers;
    } catch (const std::runtime_error &) {
    }
}

SEPARATE void vector_of_raw_pointers(bool bug) {
    std::vector<long *> owned;
    for (int i = 0; i < opaque(3); i++) {
        long *numbers = new long[6](); // FINDS leak vector_of_raw_pointers
        owned.push_back(opaque(numbers));
    }
    if (!bug)
        for (long *numbers : owned) delete[] numbers;
}

static const struct test_case cases[] = {
    CASE(lost_new_array),
    CASE(shared_ptr_cycle),
    CASE(exception_skips_delete),
    CASE(vector_of_raw_pointers),
};

int main(int argc, char **argv) { return RUN_CASES(argc, argv, cases); }
