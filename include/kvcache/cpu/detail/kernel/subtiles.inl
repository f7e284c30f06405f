// Converts and transposes runs of codes. Part of kernel.inl.

[[KVCACHE_ALWAYS_INLINE]] inline subtile dequantize(subtile codes, float step, float centre) noexcept {
#pragma GCC unroll 4
  for (vec& part : codes.part) part = multiply_add(part, splat(step), splat(centre));
  return codes;
}

[[KVCACHE_ALWAYS_INLINE]] inline void store_subtile(float* floats, const subtile& values, float factor) noexcept {
#pragma GCC unroll 4
  for (std::int64_t v = 0; v < subtile_vectors; ++v) store(floats + v * lanes, multiply(values.part[v], splat(factor)));
}

/// floats = codes × factor
template <class Code>
[[KVCACHE_ALWAYS_INLINE]] inline void convert_run(const Code* codes, std::int64_t stride, int count, float* floats,
                                                  float factor = 1) noexcept {
  int i = 0;
  for (; stride == 1 && i + subtile_tokens <= count; i += subtile_tokens)
    store_subtile(floats + i, load_subtile(codes + i), code_scale<Code> * factor);
#pragma GCC unroll 1
  for (; i < count; ++i) floats[i] = static_cast<float>(codes[i * stride]) * factor;
}

/// Reads `count` adjacent elements of an engine's tensor as floats, times `factor`.
[[KVCACHE_NOINLINE]] inline void read_elements(const shaped_tensor<const void>& tensor, std::int64_t first, int count,
                                               float* floats, float factor = 1) noexcept {
  if (tensor.type == element_type::f32) {
    convert_run(static_cast<const float*>(tensor.data) + first, 1, count, floats, factor);
  } else if (tensor.type == element_type::f16) {
    convert_run(static_cast<const half*>(tensor.data) + first, 1, count, floats, factor);
  } else {
    convert_run(static_cast<const bfloat16*>(tensor.data) + first, 1, count, floats, factor);
  }
}

inline void read_head(const shaped_tensor<const void>& tensor, std::int64_t token, int head, int width, float* floats,
                      float factor = 1) noexcept {
  read_elements(tensor, token * tensor.strides.token + head * tensor.strides.head, width, floats, factor);
}

/// to[pack × to_stride + token] = rows[token][pack × stride]
template <class Code>
[[KVCACHE_NOINLINE]] void transpose_codes(const Code* const* rows, std::int64_t stride, int tokens, int packs, Code* to,
                                          std::int64_t to_stride) noexcept {
  int token = 0;
  int square_packs = 0;
  if constexpr (square_bytes != 0 && sizeof(Code) <= 4) {
    constexpr int side = 16 / sizeof(Code);
    constexpr int step = square_bytes / sizeof(Code);
    square_packs = stride == 1 ? packs - packs % step : 0;
    for (; token + side <= tokens; token += side) {
      for (int pack = 0; pack < square_packs; pack += step)
        transpose_square(rows + token, pack, to + pack * to_stride + token, to_stride);
    }
  }
  for (int rest = square_packs == packs ? token : 0; rest < tokens; ++rest) {
    const Code* const row = rows[rest];
    for (std::int64_t pack = rest < token ? square_packs : 0; pack < packs; ++pack)
      to[pack * to_stride + rest] = row[pack * stride];
  }
}
