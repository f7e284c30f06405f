#pragma once

// An engine's file on Windows: windows.h comes first, with all of its macros.

#ifdef _WIN32
#include <version>  // where libstdc++ defines NOMINMAX and removes the two macros, once
#undef NOMINMAX
#ifdef __GLIBCXX__  // Unlike Microsoft's library, it cannot be read under them.
#include <bits/stdc++.h>
#endif
#include <windows.h>
#if !defined(min) || !defined(max)
#error "windows.h did not define min and max"
#endif
#endif
