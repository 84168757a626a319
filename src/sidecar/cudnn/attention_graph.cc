#include "sidecar/cudnn/attention_graph.h"

#include <limits>

namespace lockstep::sidecar::cudnn {
namespace {

using Extents = std::array<int64_t, 4>;  // batch, head, row, column

constexpr int64_t kRowAxis = 2;
constexpr int64_t kColumnAxis = 3;

// Of the tensors that a call binds. Virtual ones follow.
enum Id : int64_t {
  kQueries = 1,
  kKeys,
  kValues,
  kOut,
  kLogSums,
  kRowCount,
  kKeyCount,
  kScale,
  kPaddingScore,
  kFutureScore,
  kFirstVirtual,
};

constexpr Extents packed(const Extents& sizes) {
  return {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1};
}

struct Tensor {
  Descriptor descriptor;
  Extents sizes;
};

// Collects operations. `parts` keeps all that they refer to.
class Builder {
 public:
  explicit Builder(std::vector<Descriptor>& parts) : parts_(parts) {}

  const std::vector<cudnnBackendDescriptor_t>& operations() const { return operations_; }

  Tensor bound(Id id, cudnnDataType_t type, const Extents& sizes, const Extents& strides) {
    return tensor(id, type, sizes, strides, false);
  }
  Tensor count(Id id) { return tensor(id, CUDNN_DATA_INT32, kOne, kOne, false); }
  Tensor host_scalar(Id id) { return tensor(id, CUDNN_DATA_FLOAT, kOne, kOne, true); }
  Tensor inner(cudnnDataType_t type, const Extents& sizes) {
    return tensor(next_id_++, type, sizes, packed(sizes), false);
  }

  // The product covers `rows` rows, and as many keys along the axis that `keys_along` names.
  void multiply(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& rows,
                Descriptor::Name keys_along, const Tensor& keys) {
    const Descriptor product = keep(Descriptor(CUDNN_BACKEND_MATMUL_DESCRIPTOR)
                                        .set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_DATA_FLOAT));
    add(Descriptor(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
            .set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.descriptor)
            .set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.descriptor)
            .set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, out.descriptor)
            .set(CUDNN_ATTR_OPERATION_MATMUL_DESC, product)
            .set(CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, rows.descriptor)
            .set(keys_along, keys.descriptor));
  }

  Tensor reduce_rows(cudnnReduceTensorOp_t how, const Tensor& x) {
    Tensor out = inner(CUDNN_DATA_FLOAT, {x.sizes[0], x.sizes[1], x.sizes[2], 1});
    const Descriptor reduction = keep(Descriptor(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)
                                          .set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_DATA_FLOAT)
                                          .set(CUDNN_ATTR_REDUCTION_OPERATOR, how));
    add(Descriptor(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
            .set(CUDNN_ATTR_OPERATION_REDUCTION_DESC, reduction)
            .set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x.descriptor)
            .set(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, out.descriptor));
    return out;
  }

  // Takes one to three inputs, of which the first has the output's sizes.
  Tensor pointwise_into(const Tensor& out, cudnnPointwiseMode_t mode, cudnnDataType_t arithmetic,
                        std::initializer_list<Tensor> inputs, int64_t axis = -1) {
    Descriptor function(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    function.set(CUDNN_ATTR_POINTWISE_MODE, mode).set(CUDNN_ATTR_POINTWISE_MATH_PREC, arithmetic);
    if (axis >= 0) function.set(CUDNN_ATTR_POINTWISE_AXIS, axis);

    constexpr std::array kInputs{CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                                 CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                                 CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
    Descriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    operation.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, keep(function));
    size_t index = 0;
    for (const Tensor& input : inputs) operation.set(kInputs.at(index++), input.descriptor);
    add(operation.set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, out.descriptor));
    return out;
  }
  Tensor pointwise(cudnnPointwiseMode_t mode, std::initializer_list<Tensor> inputs,
                   cudnnDataType_t type = CUDNN_DATA_FLOAT) {
    return pointwise_into(inner(type, inputs.begin()->sizes), mode, type, inputs);
  }
  Tensor indices(const Tensor& x, int64_t axis, cudnnDataType_t arithmetic) {
    return pointwise_into(inner(CUDNN_DATA_INT32, x.sizes), CUDNN_POINTWISE_GEN_INDEX, arithmetic,
                          {x}, axis);
  }

 private:
  static constexpr Extents kOne{1, 1, 1, 1};

  Tensor tensor(int64_t id, cudnnDataType_t type, const Extents& sizes, const Extents& strides,
                bool on_host) {
    return {keep(Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
                     .set(CUDNN_ATTR_TENSOR_DATA_TYPE, type)
                     .set(CUDNN_ATTR_TENSOR_DIMENSIONS, sizes)
                     .set(CUDNN_ATTR_TENSOR_STRIDES, strides)
                     .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id)
                     .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, int64_t{16})
                     .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, id >= kFirstVirtual)
                     .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, on_host)),
            sizes};
  }

  Descriptor keep(Descriptor& part) {
    return parts_.emplace_back(part.finalize("describe an operation"));
  }
  void add(Descriptor& operation) { operations_.push_back(keep(operation).raw()); }

  std::vector<Descriptor>& parts_;
  std::vector<cudnnBackendDescriptor_t> operations_;
  int64_t next_id_ = kFirstVirtual;
};

// cuDNN finds the masks by their operations, types and order, and only then skips masked tiles.
// Other graphs with the same values are slower, or are refused.
Tensor mask_padding(Builder& graph, const Tensor& scores, const Tensor& rows, const Tensor& keys) {
  const Tensor row = graph.indices(scores, kRowAxis, CUDNN_DATA_INT32);
  const Tensor key = graph.indices(scores, kColumnAxis, CUDNN_DATA_INT32);
  const Tensor real_row = graph.pointwise(CUDNN_POINTWISE_CMP_LT, {row, rows}, CUDNN_DATA_BOOLEAN);
  const Tensor real_key = graph.pointwise(CUDNN_POINTWISE_CMP_LT, {key, keys}, CUDNN_DATA_BOOLEAN);
  const Tensor real =
      graph.pointwise(CUDNN_POINTWISE_LOGICAL_AND, {real_row, real_key}, CUDNN_DATA_BOOLEAN);
  return graph.pointwise(CUDNN_POINTWISE_BINARY_SELECT,
                         {scores, graph.host_scalar(kPaddingScore), real});
}

Tensor mask_future(Builder& graph, const Tensor& scores, const Tensor& rows, const Tensor& keys) {
  const Tensor row = graph.indices(scores, kRowAxis, CUDNN_DATA_FLOAT);
  const Tensor key = graph.indices(scores, kColumnAxis, CUDNN_DATA_FLOAT);
  const Tensor shifted = graph.pointwise(CUDNN_POINTWISE_ADD, {row, keys}, CUDNN_DATA_INT32);
  const Tensor last = graph.pointwise(CUDNN_POINTWISE_SUB, {shifted, rows}, CUDNN_DATA_INT32);
  const Tensor seen = graph.pointwise(CUDNN_POINTWISE_CMP_GE, {last, key}, CUDNN_DATA_BOOLEAN);
  return graph.pointwise(CUDNN_POINTWISE_BINARY_SELECT,
                         {scores, graph.host_scalar(kFutureScore), seen});
}

// Returns the probabilities, in FP16.
Tensor softmax(Builder& graph, const Tensor& scores) {
  const Tensor top = graph.reduce_rows(CUDNN_REDUCE_TENSOR_MAX, scores);
  const Tensor lowered = graph.pointwise(CUDNN_POINTWISE_SUB, {scores, top});
  const Tensor weights = graph.pointwise(CUDNN_POINTWISE_EXP, {lowered});
  const Tensor sum = graph.reduce_rows(CUDNN_REDUCE_TENSOR_ADD, weights);
  const Tensor log = graph.pointwise(CUDNN_POINTWISE_LOG, {sum});
  graph.pointwise_into(graph.bound(kLogSums, CUDNN_DATA_FLOAT, top.sizes, packed(top.sizes)),
                       CUDNN_POINTWISE_ADD, CUDNN_DATA_FLOAT, {top, log});
  return graph.pointwise_into(graph.inner(CUDNN_DATA_HALF, scores.sizes), CUDNN_POINTWISE_DIV,
                              CUDNN_DATA_FLOAT, {weights, sum});
}

void attend(Builder& graph, const LockstepSidecarShape& shape, const LockstepSidecarLimits& limits,
            bool causal) {
  const int64_t size = shape.head_size;
  const int64_t row_width = shape.query_heads * size;
  const int64_t key_width = shape.kv_heads * size;
  const auto like_queries = [&](Id id) {
    return graph.bound(id, CUDNN_DATA_HALF, {1, shape.query_heads, limits.rows, size},
                       {limits.rows * row_width, size, row_width, 1});
  };
  const Tensor transposed_keys =
      graph.bound(kKeys, CUDNN_DATA_HALF, {1, shape.kv_heads, size, limits.keys},
                  {limits.keys * key_width, size, 1, key_width});
  const Tensor values =
      graph.bound(kValues, CUDNN_DATA_HALF, {1, shape.kv_heads, limits.keys, size},
                  {limits.keys * key_width, size, key_width, 1});
  const Tensor rows = graph.count(kRowCount);
  const Tensor keys = graph.count(kKeyCount);

  Tensor scores = graph.inner(CUDNN_DATA_FLOAT, {1, shape.query_heads, limits.rows, limits.keys});
  graph.multiply(like_queries(kQueries), transposed_keys, scores, rows,
                 CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, keys);
  scores = graph.pointwise(CUDNN_POINTWISE_MUL, {scores, graph.host_scalar(kScale)});
  scores = mask_padding(graph, scores, rows, keys);
  if (causal) scores = mask_future(graph, scores, rows, keys);
  const Tensor probabilities = softmax(graph, scores);
  graph.multiply(probabilities, values, like_queries(kOut), rows,
                 CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, keys);
}

}  // namespace

AttentionGraph::AttentionGraph(cudnnHandle_t handle, const LockstepSidecarShape& shape,
                               const LockstepSidecarLimits& limits, bool causal)
    : causal_(causal), graph_(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) {
  Builder builder(parts_);
  attend(builder, shape, limits, causal);
  graph_
      .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR,
           builder.operations().size(), builder.operations().data())
      .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, handle)
      .finalize("build the graph of attention");
}

Descriptor AttentionGraph::bind(const LockstepSidecarCall& call) {
  scale_ = call.scale;
  alignas(16) static constexpr float kMasked = -std::numeric_limits<float>::infinity();
  constexpr std::array<int64_t, 10> kIds{kQueries,      kKeys,       kValues,   kOut,
                                         kLogSums,      kRowCount,   kKeyCount, kScale,
                                         kPaddingScore, kFutureScore};
  const std::array<const void*, kIds.size()> pointers{
      call.queries,          call.keys, call.values, call.out, call.log_sums, call.device_row_count,
      call.device_key_count, &scale_,   &kMasked,    &kMasked};
  const size_t count = causal_ ? kIds.size() : kIds.size() - 1;
  return Descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
      .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, count, pointers.data())
      .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, count, kIds.data())
      .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, call.workspace)
      .finalize("bind a call's memory");
}

}  // namespace lockstep::sidecar::cudnn
