/* The functions of cuRAND that a candle device links. They succeed and generate nothing. */

#define SUCCEED(function) \
    int function(void) { return 0; }

SUCCEED(curandCreateGenerator)
SUCCEED(curandDestroyGenerator)
SUCCEED(curandSetPseudoRandomGeneratorSeed)
SUCCEED(curandSetStream)
