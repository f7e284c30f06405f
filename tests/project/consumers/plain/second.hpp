#pragma once

#include <kvcache/kvcache.hpp>

bool attends_rightly(kvcache::instruction_set instructions);
