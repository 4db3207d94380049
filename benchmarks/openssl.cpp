// The baseline for mask_sum: OpenSSL's AES-256-CTR into a buffer that stays in L1, then an add.
#include <openssl/crypto.h>
#include <openssl/evp.h>

#include <algorithm>
#include <cstdint>

extern "C" const char* version() { return OpenSSL_version(OPENSSL_VERSION); }

// With a null `sum` it makes the keystreams and drops them.
extern "C" void mask_sum(const uint8_t* keys, const uint8_t* ivs, size_t count, size_t n,
                         uint64_t* sum) {
  constexpr size_t kChunkWords = 1024;
  alignas(64) static const uint8_t kZeros[kChunkWords * 8] = {};
  alignas(64) uint64_t chunk[kChunkWords];
  EVP_CIPHER_CTX* context = EVP_CIPHER_CTX_new();
  EVP_EncryptInit_ex(context, EVP_aes_256_ctr(), nullptr, nullptr, nullptr);
  for (size_t stream = 0; stream < count; ++stream) {
    EVP_EncryptInit_ex(context, nullptr, nullptr, keys + (32 * stream), ivs + (16 * stream));
    for (size_t begin = 0; begin < n; begin += kChunkWords) {
      const size_t words = std::min(kChunkWords, n - begin);
      int written = 0;
      EVP_EncryptUpdate(context, reinterpret_cast<uint8_t*>(chunk), &written, kZeros,
                        static_cast<int>(words * 8));
      if (sum == nullptr) continue;
      for (size_t i = 0; i < words; ++i) sum[begin + i] += chunk[i];
    }
  }
  EVP_CIPHER_CTX_free(context);
}

extern "C" void aes_ctr(const uint8_t* key, const uint8_t* iv, const uint8_t* in, uint8_t* out,
                        int bytes) {
  EVP_CIPHER_CTX* context = EVP_CIPHER_CTX_new();
  EVP_EncryptInit_ex(context, EVP_aes_256_ctr(), nullptr, key, iv);
  int written = 0;
  EVP_EncryptUpdate(context, out, &written, in, bytes);
  EVP_CIPHER_CTX_free(context);
}
