// The standard containers, algorithms and regular expressions, for g++ to instantiate and optimise.
#include <algorithm>
#include <map>
#include <regex>
#include <string>
#include <vector>

bool matches(const std::string &text, const std::string &pattern) {
    return std::regex_search(text, std::regex(pattern));
}

std::map<std::string, int> count(std::vector<std::string> words) {
    std::sort(words.begin(), words.end());
    std::map<std::string, int> counts;
    for (const auto &word : words) counts[word]++;
    return counts;
}
