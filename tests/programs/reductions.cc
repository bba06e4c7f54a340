// All-reduces between two GPUs with each operator, and prints the operators whose every element equals the host's.
#include <cuda_runtime.h>
#include <nccl.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#define CHECK(call) \
  if ((call) != 0) fprintf(stderr, "%s failed\n", #call), exit(1)

constexpr int kRanks = 2;
constexpr size_t kCount = 101;

// Both signs, each rank sometimes the larger, and thirds, which every precision rounds in its own way.
template <typename T>
T input(int rank, size_t index) {
  const T third = (T(index) - 50) / 3;
  return rank == 0 ? third : 1 - third / 7;
}

template <typename T>
T expected(ncclRedOp_t op, T a, T b) {
  switch (op) {
    case ncclSum: return a + b;
    case ncclProd: return a * b;
    case ncclMin: return std::min(a, b);
    case ncclMax: return std::max(a, b);
    default: return a / 2 + b / 2;
  }
}

template <typename T>
bool is_right(ncclComm_t* comms, ncclDataType_t type, ncclRedOp_t op) {
  std::vector<T> values(kCount);
  T* buffers[kRanks];
  for (int rank = 0; rank < kRanks; rank++) {
    for (size_t index = 0; index < kCount; index++) values[index] = input<T>(rank, index);
    CHECK(cudaSetDevice(rank));
    CHECK(cudaMalloc(&buffers[rank], kCount * sizeof(T)));
    CHECK(cudaMemcpy(buffers[rank], values.data(), kCount * sizeof(T), cudaMemcpyHostToDevice));
  }
  CHECK(ncclGroupStart());
  for (int rank = 0; rank < kRanks; rank++) {
    CHECK(ncclAllReduce(buffers[rank], buffers[rank], kCount, type, op, comms[rank], nullptr));
  }
  CHECK(ncclGroupEnd());
  bool right = true;
  for (int rank = 0; rank < kRanks; rank++) {
    CHECK(cudaSetDevice(rank));
    CHECK(cudaStreamSynchronize(nullptr));
    CHECK(cudaMemcpy(values.data(), buffers[rank], kCount * sizeof(T), cudaMemcpyDeviceToHost));
    for (size_t index = 0; index < kCount; index++) {
      right &= values[index] == expected(op, input<T>(0, index), input<T>(1, index));
    }
  }
  return right;
}

template <typename T>
void print_right_operators(ncclComm_t* comms, ncclDataType_t type, const char* type_name) {
  const struct {
    ncclRedOp_t op;
    const char* name;
  } operators[] = {{ncclSum, "sum"}, {ncclProd, "product"}, {ncclMin, "min"}, {ncclMax, "max"}, {ncclAvg, "average"}};
  printf("%s:", type_name);
  for (const auto& each : operators) {
    if (is_right<T>(comms, type, each.op)) printf(" %s", each.name);
  }
  printf("\n");
}

int main() {
  ncclComm_t comms[kRanks];
  CHECK(ncclCommInitAll(comms, kRanks, nullptr));
  print_right_operators<float>(comms, ncclFloat32, "float");
  print_right_operators<double>(comms, ncclFloat64, "double");
  for (ncclComm_t comm : comms) CHECK(ncclCommDestroy(comm));
}
