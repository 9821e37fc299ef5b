// All-reduce between two ranks of Gloo on TCP, timed as side/all_reduce.rs times it.
// usage: all_reduce RANK SECONDS BYTES ALGORITHM FOLDER, where the ranks meet through an empty folder.
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <functional>
#include <string>
#include <vector>

#include <gloo/allreduce.h>
#include <gloo/allreduce_halving_doubling.h>
#include <gloo/allreduce_ring_chunked.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

using Context = std::shared_ptr<gloo::Context>;
using Reduction = void (*)(void *, const void *, const void *, size_t);

static double seconds(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

// The call that PyTorch makes.
template <typename T>
static void all_reduce(const Context &context, T *data, size_t count, Reduction reduction) {
  gloo::AllreduceOptions options(context);
  options.setOutput(data, count);
  options.setReduceFunction(reduction);
  gloo::allreduce(options);
}

static double across_ranks(const Context &context, double value, Reduction reduction) {
  all_reduce(context, &value, 1, reduction);
  return value;
}

template <template <typename> class Algorithm>
static std::function<void()> prepared(const Context &context, std::vector<float> &data) {
  auto algorithm = new Algorithm<float>(context, {data.data()}, data.size());
  return [=] { algorithm->run(); };
}

int main(int argc, char **argv) {
  if (argc != 6) return 2;
  int rank = std::stoi(argv[1]);
  double duration = std::stod(argv[2]);
  std::vector<float> data(std::stol(argv[3]) / sizeof(float));
  std::string name = argv[4];

  auto device = gloo::transport::tcp::CreateDevice("127.0.0.1");
  auto context = std::make_shared<gloo::rendezvous::Context>(rank, 2);
  gloo::rendezvous::FileStore store(argv[5]);
  context->connectFullMesh(store, device);
  std::function<void()> call = [&] { all_reduce(context, data.data(), data.size(), gloo::sum<float>); };
  if (name == "chunked ring") call = prepared<gloo::AllreduceRingChunked>(context, data);
  if (name == "halving") call = prepared<gloo::AllreduceHalvingDoubling>(context, data);

  auto timed = [&](long calls) {
    double start = seconds(CLOCK_MONOTONIC);
    while (calls--) call();
    return seconds(CLOCK_MONOTONIC) - start;
  };
  auto verify = [&] {
    for (size_t i = 0; i < data.size(); i++) data[i] = i % 1021 * (rank + 1);
    call();
    for (size_t i = 0; i < data.size(); i++)
      if (data[i] != i % 1021 * 3) std::fputs("a wrong sum\n", stderr), std::_Exit(1);
  };
  verify();

  long calls = 1;
  double time;
  while ((time = across_ranks(context, timed(calls), gloo::max<double>)) < duration / 8) calls *= 2;
  calls = calls * duration / time + 1;

  double cpu = seconds(CLOCK_PROCESS_CPUTIME_ID);
  time = timed(calls);
  cpu = across_ranks(context, seconds(CLOCK_PROCESS_CPUTIME_ID) - cpu, gloo::sum<double>);
  verify();
  std::printf("result [%ld, %.9f, %.9f]\n", calls, time, cpu);
  std::fflush(stdout);

  // Gloo aborts if its peer goes first.
  store.set("done" + std::to_string(rank), {1});
  store.wait({"done" + std::to_string(1 - rank)});
  std::_Exit(0);
}
