#pragma once

// An engine's file on Windows: windows.h comes first, with all of its macros.

#ifdef _WIN32
#include <windows.h>
#endif

// MinGW's windows.h leaves these two out, as libstdc++ cannot be read under them.
#if defined(__MINGW32__) && __has_include(<bits/stdc++.h>)
#include <bits/stdc++.h>
#define min(a, b) windows_min
#define max(a, b) windows_max
#endif
