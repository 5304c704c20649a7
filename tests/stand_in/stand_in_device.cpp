// The part of the stand-in CUDA device that lives in torch's dispatcher; see stand_in_device.py.
// It registers a device guard, an allocator of host memory and CUDA's hooks, and one boxed kernel
// that checks an operator's devices, runs the CPU's kernel on the same bytes, and counts the work.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ScalarOps.h>
#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/ForeachUtils.h>
#include <ATen/ops/randperm.h>
#include <ATen/ops/zeros.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>
#include <unistd.h>
#include <atomic>
#include <map>
#include <mutex>
#include <set>
using at::Tensor; using c10::Device; using c10::IValue; using c10::DispatchKey; using std::string;
using Names = std::set<string>;

static int gpus = 1, sync_mode = 0, owner = 0;
static bool recording = false;
static string journal;
static std::mutex mutex;
static std::atomic<int64_t> live_bytes = 0, peak_bytes = 0;
static thread_local c10::DeviceIndex current = 0;

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return at::kCUDA; }
  Device getDevice() const override { return {at::kCUDA, current}; }
  void uncheckedSetDevice(Device d) const noexcept override { current = d.index(); }
  void setDevice(Device d) const override {
    TORCH_CHECK(d.index() < gpus, "CUDA error: invalid device ordinal");
    current = d.index();
  }
  Device exchangeDevice(Device d) const override { auto old = getDevice(); setDevice(d); return old; }
  c10::Stream getStream(Device d) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, d.has_index() ? d : getDevice());
  }
  c10::Stream getDefaultStream(Device d) const override { return getStream(d); }
  c10::Stream getNewStream(Device d, int) const override { return getStream(d); }
  c10::Stream getStreamFromGlobalPool(Device d, bool) const override { return getStream(d); }
  c10::Stream exchangeStream(c10::Stream s) const noexcept override { return s; }
  c10::DeviceIndex deviceCount() const noexcept override { return gpus; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

// Keeps a storage alive under another device's name. On a GPU, its bytes count as allocated.
struct Loan {
  c10::Storage storage;
  int64_t counted;
  static c10::DataPtr of(c10::Storage storage, Device device) {
    auto* loan = new Loan{storage, device.is_cuda() ? int64_t(storage.nbytes()) : 0};
    peak_bytes = std::max(peak_bytes.load(), live_bytes += loan->counted);
    return {storage.mutable_data(), loan, [](void* p) { delete (Loan*)p; }, device};
  }
  ~Loan() { live_bytes -= counted; }
};

struct DeviceMemory : c10::Allocator {
  c10::DataPtr allocate(size_t n) override {
    c10::Storage block(c10::Storage::use_byte_size_t(), n, c10::GetDefaultCPUAllocator());
    return Loan::of(block, {at::kCUDA, current});
  }
  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
} device_memory;

static auto& pinned = *new std::set<const void*>;
struct PinnedMemory : c10::Allocator {
  static void release(void* p) { std::lock_guard lock(mutex); pinned.erase(p); free(p); }
  c10::DataPtr allocate(size_t n) override {
    void* p = aligned_alloc(64, n / 64 * 64 + 64);
    std::lock_guard lock(mutex);
    pinned.insert(p);
    return {p, p, release, at::kCPU};
  }
  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
} pinned_memory;

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const { return true; }  // no `override`, since torch 2.6 lacks these two
  bool isAvailable() const { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return gpus; }
  c10::DeviceIndex getCurrentDevice() const override { return current; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* p) const override { std::lock_guard lock(mutex); return pinned.count(p); }
};

// The same bytes as a tensor of another device.
static Tensor relabelled(const Tensor& t, Device device) {
  c10::Allocator* allocator = device.is_cuda() ? &device_memory : c10::GetDefaultCPUAllocator();
  c10::Storage storage(c10::Storage::use_byte_size_t(), t.storage().nbytes(),
                       Loan::of(t.storage(), device), allocator, true);
  c10::DispatchKeySet keys(device.is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  auto result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, t.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  return result;
}

template <class F> static IValue mapped(const IValue& v, F&& f) {
  if (v.isTensor()) return v.toTensor().defined() ? IValue(f(v.toTensor())) : v;
  if (!v.isList()) return v;
  auto list = v.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, mapped(list.get(i), f));
  return list;
}

static double bytes_of(const Tensor& t) {
  double n = t.element_size();
  for (int d = 0; d < t.dim(); d++) n *= t.stride(d) ? t.size(d) : 1;
  return n;
}

// The rows for each of which CUDA starts a block of threads. Since torch 2.8 it does so when one index
// picks whole rows that are a multiple of 16 bytes long, however short they are.
static int64_t blocks_for_rows(const string& name, const IValue* arguments) {
  if (name != "index_select" && name != "gather" && name != "index") return 0;
  const Tensor& table = arguments[0].toTensor();
  if (table.dim() < 2 || !table.numel() || !table.is_contiguous()) return 0;
  if (table.nbytes() / table.size(0) % 16) return 0;
  if (name == "index") {
    auto indices = arguments[1].toList();
    return indices.size() == 1 ? indices.get(0).toTensor().numel() : 0;
  }
  const Tensor& index = arguments[2].toTensor();
  bool whole_rows = name == "index_select" || index.stride(-1) == 0;
  return arguments[1].toInt() == 0 && whole_rows ? index.size(0) : 0;
}

// A GPU's threads write in any order, and each of its 16-bit additions rounds the sum.
static void scatter_as_cuda(const string& name, IValue* arguments) {
  static auto generator = at::detail::createCPUGenerator(0);
  constexpr int64_t most_16_bit_terms = 4;
  const bool by_rows = name.starts_with("index_");
  const Tensor &target = arguments[0].toTensor(), index = arguments[2].toTensor();
  if (!arguments[3].isTensor() || !index.dim() || !index.numel()) return;
  const int64_t dim = arguments[1].toInt(), along = by_rows ? 0 : dim;
  if (name.find("_add") != string::npos && target.is_floating_point() && target.element_size() == 2) {
    auto terms = at::zeros(by_rows ? target.sizes().slice((dim + target.dim()) % target.dim(), 1) : target.sizes());
    int64_t most = terms.scatter_add_(along, index.to(at::kLong), terms.new_ones(index.sizes())).max().item().toLong();
    TORCH_CHECK(most <= most_16_bit_terms, name, " adds ", most, " values of 16 bits into one slot");
  }
  Tensor order = at::randperm(index.size(along), generator);
  arguments[2] = index.index_select(along, order);
  arguments[3] = arguments[3].toTensor().index_select(dim, order);
}

// CUDA divides by a number of the host by multiplying with its reciprocal. Returns the operator to run.
static c10::OperatorHandle dividing_as_cuda(const c10::OperatorHandle& op, const string& name, IValue* arguments) {
  auto type = arguments[0].toTensor().scalar_type();
  double divisor = arguments[1].toTensor().item().toDouble();
  double reciprocal = type == at::kDouble ? 1 / divisor : 1.f / float(divisor);
  arguments[1] = at::native::wrapped_scalar_tensor(reciprocal);
  return c10::Dispatcher::singleton().findSchemaOrThrow(name == "div" ? "aten::mul" : "aten::mul_", "Tensor");
}

static void metadata_only(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

static void kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const Names waits{"_local_scalar_dense", "nonzero", "masked_select", "bincount", "equal",
      "_unique", "_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"};
  static const Names indexing{"index", "_index_put_impl_"};
  static const Names takes_scalars{"fill_", "masked_fill_", "index_fill_", "_index_put_impl_", "where",
      "floor_divide", "floor_divide_"};
  static const Names products{"convolution", "convolution_backward", "mm", "bmm", "addmm", "baddbmm"};
  static const Names scatters{"scatter", "scatter_", "scatter_add", "scatter_add_", "scatter_reduce",
      "scatter_reduce_", "index_add", "index_add_", "index_copy", "index_copy_"};
  const auto& schema = op.schema();
  const string name = schema.name().substr(schema.name().find("::") + 2);
  TORCH_CHECK(getpid() == owner, "Cannot re-initialize CUDA in forked subprocess (", name, ")");
  c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset);
  const size_t first = stack->size() - schema.arguments().size();
  auto argument = [&](size_t i) -> IValue& { return (*stack)[first + i]; };
  const bool copies = name == "copy_", listed = name.starts_with("_foreach_");
  const bool scalars_pass = op.hasTag(at::Tag::pointwise) || listed || takes_scalars.count(name);
  const bool divides_by_number = (name == "div" || name == "div_") && schema.overload_name() == "Tensor" &&
                                 argument(1).toTensor().is_cpu();
  string kind = waits.count(name) ? "sync" : "kernel", types;
  double bytes = 0, flops = 0;
  size_t launches = 1;

  if (copies) {
    Tensor to = argument(0).toTensor(), from = argument(1).toTensor();
    if (to.is_cpu()) kind = "d2h";
    if (from.is_cpu()) kind = from.is_pinned() ? "h2d-pinned" : "h2d-pageable";
    if (kind != "kernel" && !argument(2).toBool()) kind += "-sync";
  }
  if (listed || name.starts_with("_fused_")) {
    std::vector<std::vector<Tensor>> lists;
    for (size_t i = 0; i < schema.arguments().size(); i++)
      if (argument(i).isTensorList() && schema.arguments()[i].name() != "state_steps")
        if (auto list = argument(i).toTensorVector(); !list.empty()) lists.push_back(list);
    std::vector<at::TensorList> views(lists.begin(), lists.end());
    bool alike = views.empty() || at::native::check_fast_path_restrictions(views);
    TORCH_CHECK(alike || listed, name, ": params, grads and state must have the same dtype, device and layout");
    if (!alike) launches = lists[0].size();
  }

  std::optional<Device> device;
  auto meet = [&](Device d) {
    if (!d.has_index()) d = Device(at::kCUDA, current);
    TORCH_CHECK(!device || *device == d || copies, "Expected all tensors to be on the same device, "
                "but found ", *device, " and ", d, " (", name, ")");
    device = d;
  };
  std::map<c10::TensorImpl*, std::pair<Tensor, Tensor>> twins;  // on the device, and on the host
  std::optional<at::ScalarType> product_type;
  bool widens = products.count(name) && !schema.is_mutable();
  for (size_t i = 0; i < schema.arguments().size(); i++) {
    const string& role = schema.arguments()[i].name();
    if (argument(i).isDevice()) { meet(argument(i).toDevice()); argument(i) = Device(at::kCPU); }
    TORCH_CHECK(!argument(i).isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu'");
    if (role == "half_to_float" && argument(i).toBool()) {
      argument(0) = argument(0).toTensor().to(at::kFloat);
      argument(i) = false;
    }
    if (role == "input_dtype") argument(i) = argument(0).toTensor().scalar_type();  // its backward pass
    argument(i) = mapped(argument(i), [&](const Tensor& t) -> Tensor {
      bool is_index = indexing.count(name) && role == "indices";
      if (is_index && (t.is_cpu() || t.scalar_type() == at::kBool)) kind = "sync";
      if (t.is_cpu()) {
        bool scalar = t.dim() == 0 && scalars_pass && !schema.is_mutable({c10::SchemaArgType::input, i});
        TORCH_CHECK(copies || scalar || is_index, "Expected all tensors to be on the same device, but '",
                    role, "' of ", name, " is on the cpu");
        return t;
      }
      meet(t.device());
      bytes += bytes_of(t);
      if (types.size() < 40) types += string(c10::toString(t.scalar_type())) + " ";
      auto& twin = twins[t.unsafeGetTensorImpl()];
      if (!twin.first.defined()) twin = {t, relabelled(t, at::kCPU)};
      if (!widens) return twin.second;
      // As tensor cores do: 16-bit factors, a 32-bit sum, and a 16-bit result.
      TORCH_CHECK(product_type.value_or(t.scalar_type()) == t.scalar_type() && t.is_floating_point(),
                  name, ": the factors must have one floating type");
      product_type = t.scalar_type();
      return t.element_size() == 2 ? twin.second.to(at::kFloat) : twin.second;
    });
  }
  if (kind.ends_with("sync")) {
    TORCH_CHECK(sync_mode != 2, "called a synchronizing CUDA operation (", name, ")");
    if (sync_mode == 1) TORCH_WARN("called a synchronizing CUDA operation (", name, ")");
  }
  if (name == "convolution_backward") {
    auto wanted = argument(10).toBoolList();
    launches = wanted.get(0) + wanted.get(1) + wanted.get(2);
    auto weight = argument(2).toTensor();
    flops = 2. * argument(0).toTensor().numel() * weight.numel() / weight.size(0) * (wanted.get(0) + wanted.get(1));
  } else if (name == "convolution") {
    flops = 2. * argument(1).toTensor().numel() / argument(1).toTensor().size(0);
    launches += argument(2).isTensor() && argument(2).toTensor().defined();
  } else if (widens) {
    flops = 2. * argument(name.find("add") != string::npos).toTensor().size(-1);
  }

  const int64_t rows = blocks_for_rows(name, &argument(0));
  if (scatters.count(name)) scatter_as_cuda(name, &argument(0));
  auto on_host = divides_by_number ? dividing_as_cuda(op, name, &argument(0)) : op;
  on_host.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);

  for (auto& [impl, twin] : twins) {  // an `out` may have been resized
    auto& [own, host] = twin;
    if (own.storage().data() != host.storage().data())
      impl->set_storage_keep_dtype(relabelled(host, own.device()).storage());
    if (own.sizes() != host.sizes()) impl->set_sizes_and_strides(host.sizes(), host.strides());
  }
  for (size_t i = 0; i < schema.returns().size(); i++)
    argument(i) = mapped(argument(i), [&](Tensor t) -> Tensor {
      for (auto& [impl, twin] : twins) if (twin.second.is_same(t)) return twin.first;
      if (copies) return t;
      if (widens) t = t.to(*product_type);
      if (name != "convolution_backward") flops *= t.numel();
      bytes += bytes_of(t);
      return relabelled(t, device.value_or(Device(at::kCUDA, current)));
    });
  if (recording && !name.starts_with("empty")) {
    std::lock_guard lock(mutex);
    journal += c10::str(name, "\t", kind, "\t", launches, "\t", bytes, "\t", flops, "\t", rows, "\t", types, "\n");
  }
}

extern "C" {
void start(int count) {
  gpus = count;
  owner = getpid();
  c10::impl::DeviceGuardImplRegistrar(at::kCUDA, new Guard);
  c10::SetAllocator(at::kCUDA, &device_memory);
  // In a build for CUDA, DDP would time itself with the driver's events.
  c10d::TimerRegistry()->Register(at::kCUDA, [](Device) { return nullptr; }, c10::REGISTRY_PREFERRED);
  // torch has made its own hooks by now, and never asks again. Neither class has any field.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}
void adopt(const char* space, const char* name, int only_metadata) {
  auto* library = new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);
  library->impl(name, only_metadata ? torch::CppFunction::makeFromBoxedFunction<metadata_only>()
                                    : torch::CppFunction::makeFromBoxedFunction<kernel>());
}
void set_sync_mode(int mode) { sync_mode = mode; }
void set_recording(int on) { recording = on; if (on) journal.clear(); }
int64_t allocated_bytes(int at_most) { return at_most ? peak_bytes : live_bytes; }
void reset_peak() { peak_bytes = live_bytes.load(); }
const char* read_journal() { return journal.c_str(); }
}
