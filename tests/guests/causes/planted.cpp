// Each case ends in a crash or a false assertion, away from the line that is guilty.
#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vassert.h>
#include <vector>

#define APART __attribute__((noipa))

volatile long sink;

APART static int given(int value) { return value; }
APART static void busy() {
    for (int i = 0; i < 20; i++) sink = std::to_string(i * 1e30).size();
}

struct Shape {
    int sides = 3;
    virtual int corners() const { return sides; }
    virtual ~Shape() = default;
};
struct Scene { std::unique_ptr<Shape> shape = std::make_unique<Shape>(); };

APART static int sides(const Scene &scene) { return scene.shape->sides; }
APART static int corners(const Shape *shape) { return shape->corners(); }

static void moved_from() {
    Scene scene;
    auto taken = std::move(scene.shape); // GUILTY moved_from
    busy();
    sink = sides(scene);
}

static void wiped_vtable() {
    auto *shape = new Shape;
    std::memset(static_cast<void *>(shape), 0, given(sizeof *shape)); // GUILTY wiped_vtable
    busy();
    sink = corners(shape);
}

static void missing_key() {
    std::map<int, Shape *> shapes{{1, new Shape}};
    std::vector<Shape *> chosen;
    Shape *found = shapes[given(2)]; // GUILTY missing_key
    for (int i = 0; i < given(9); i++) chosen.push_back(found);
    sink = corners(chosen[0]);
}

static void reset_by_thread() {
    Scene scene;
    std::thread([&] {
        scene.shape.reset(); // GUILTY reset_by_thread
    }).join();
    sink = sides(scene);
}

APART static size_t last_of(const std::vector<int> &values) {
    return (values.size() - 1) / 2; // GUILTY wild_index
}
APART static int at(const std::vector<int> &values, size_t index) { return values[index >> 20]; }
static void wild_index() {
    std::vector<int> none, some(4);
    size_t index = last_of(none);
    busy();
    sink = at(some, index);
}

static void unsorted() {
    std::vector<int> values;
    for (int i = 0; i < given(20); i++) values.push_back(i * 3);
    values[given(7)] = -1; // GUILTY unsorted
    values.back() += 5;
    busy();
    VASSERT(std::is_sorted(values.begin(), values.end()));
}

static void stale_index() {
    std::vector<std::string> rows{"a", "b", "c"};
    std::map<std::string, size_t> index{{"a", 0}, {"b", 1}, {"c", 2}};
    rows.pop_back(); // GUILTY stale_index
    busy();
    VASSERT(std::all_of(index.begin(), index.end(), [&](auto &entry) { return entry.second < rows.size(); }));
}

static void overwritten_value() {
    std::map<std::string, int> stock{{"bolt", 4}, {"nut", 9}, {"screw", 2}};
    stock["nut"] -= given(12); // GUILTY overwritten_value
    stock["bolt"] += given(1);
    busy();
    VASSERT(std::all_of(stock.begin(), stock.end(), [](auto &entry) { return entry.second >= 0; }));
}

static void broken_path() {
    std::string path = "/var/lib/a/rather/long/path";
    path[given(0)] = '.'; // GUILTY broken_path
    path[given(26)] = 's';
    busy();
    VASSERT(path.rfind("/var", 0) == 0);
}

#define CASE(name) if (!std::strcmp(argv[1], #name)) name();
int main(int argc, char **argv) {
    if (argc < 2) return 2;
    CASE(moved_from) CASE(wiped_vtable) CASE(missing_key) CASE(reset_by_thread) CASE(wild_index)
    CASE(unsorted) CASE(stale_index) CASE(overwritten_value) CASE(broken_path)
}
