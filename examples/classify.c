/* Classifies a digit with an exported model, and needs no Python to run:
 *
 *     ulna export examples/digits.tflite --name digits --output build
 *     cc -I build examples/classify.c build/digits.o -lm -o build/classify
 *     build/classify
 */
#include <math.h>
#include <stdalign.h>
#include <stdio.h>

#include "digits.h"

static const char picture[DIGITS_INPUT0_ELEMENTS + 1] =
    " ###### "
    " ###### "
    "     ## "
    "    ##  "
    "   ##   "
    "   ##   "
    "  ##    "
    "  ##    ";

static alignas(DIGITS_ARENA_ALIGNMENT) unsigned char arena[DIGITS_ARENA_BYTES];

static digits_input0_t quantize(float real) {
    return (digits_input0_t)fminf(fmaxf(roundf(real / DIGITS_INPUT0_SCALE) + DIGITS_INPUT0_ZERO_POINT, -128), 127);
}

int main(void) {
    digits_input0_t image[DIGITS_INPUT0_ELEMENTS];
    digits_output0_t scores[DIGITS_OUTPUT0_ELEMENTS];
    const void *inputs[] = {image};
    void *outputs[] = {scores};

    for (int i = 0; i < DIGITS_INPUT0_ELEMENTS; i++) {
        image[i] = quantize(picture[i] == '#' ? -1.0f : 1.0f); /* The model reads dark on light. */
    }

    int status = digits_init(arena);
    if (status == DIGITS_OK) {
        status = digits_run(arena, inputs, outputs);
    }
    if (status != DIGITS_OK) {
        fprintf(stderr, "%s\n", digits_status_text(status));
        return 1;
    }

    int best = 0;
    for (int digit = 1; digit < DIGITS_OUTPUT0_ELEMENTS; digit++) {
        best = scores[digit] > scores[best] ? digit : best;
    }
    printf("%d, with probability %.3f\n", best, DIGITS_OUTPUT0_SCALE * (scores[best] - DIGITS_OUTPUT0_ZERO_POINT));
    return 0;
}
