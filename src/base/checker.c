#include "base/checker.h"

const struct checker *checker;
