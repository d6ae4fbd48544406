// What the C and C++ test programs share. Each runs the scenario that its argument names, and asks
// the test that started it to work the control plane.

#include <haltgate.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition)                                                                          \
    ((condition)                                                                                   \
         ? (void)0                                                                                 \
         : (fprintf(stderr, "%s:%d: expected %s\n", __FILE__, __LINE__, #condition), exit(1)))

#define SCENARIO(function)                                                                         \
    if (argc == 2 && strcmp(argv[1], #function) == 0) return function(), 0

// Only ever reached by a test that is failing.
enum { TIMEOUT_MS = 60000 };

typedef struct {
    char text[256];
} reply;

// Returns once the control plane has done it. `serve` in conftest.py has the verbs.
static inline reply ask(const char *verb, const char *argument) {
    reply answer;
    printf("%s %s\n", verb, argument);
    fflush(stdout);
    EXPECT(fgets(answer.text, sizeof answer.text, stdin));
    answer.text[strcspn(answer.text, "\n")] = '\0';
    return answer;
}

// Takes the URL and the token from the environment, and allows for Valgrind's pace.
static inline haltgate_options test_options(void) {
    haltgate_options options;
    memset(&options, 0, sizeof options);
    options.size = sizeof options;
    options.timeout_ms = TIMEOUT_MS;
    return options;
}
