#pragma once

// All that the tiers use of OpenSSL 3's libcrypto, for a system that has the library but not its headers.

#include <cstddef>

struct evp_md_st;
struct engine_st;

extern "C" const evp_md_st* EVP_sha256();
extern "C" int EVP_Digest(const void* bytes, std::size_t size, unsigned char* digest, unsigned* digest_size,
                          const evp_md_st* algorithm, engine_st* engine);
