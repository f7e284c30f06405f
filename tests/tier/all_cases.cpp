// One translation unit, so that each cache is compiled once.

#include "docs/tier_samples.hpp"
#include "tier/chain.hpp"
#include "tier/contention.hpp"
#include "tier/disk.hpp"
#include "tier/prometheus.hpp"
#include "tier/remote.hpp"
#include "tier/saved.hpp"
#include "tier/tls.hpp"
#include "tier/windows.hpp"
