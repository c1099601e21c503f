// An in-order queue of parallel stages, like a GPU's stream.
//
// `submit` returns at once and the workers start on the stage. There is one worker fewer than
// threads: the caller is free to prepare the next thing, and becomes the last thread in `wait`.
// Tasks go to whichever thread asks first, so no stage needs all threads to be present.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace fd {

class Stream {
 public:
  explicit Stream(int threads);
  ~Stream();

  int threads() const { return threads_; }

  // Queues run(0) ... run(tasks - 1), to start when all earlier stages have ended.
  void submit(int tasks, std::function<void(int)> run);
  // A mark that `wait` reaches when everything submitted so far has ended.
  uint64_t mark() const { return submitted_.load(); }
  bool idle() const { return finished() == mark(); }
  void wait(uint64_t mark);
  // Ends the workers. Later stages run on the caller alone.
  void stop();

 private:
  static constexpr int kTaskBits = 24;
  static constexpr uint64_t kSlots = 4096;  // More than the stages of a step of a deep model.

  struct alignas(64) Stage {
    std::function<void(int)> run;
    std::atomic<int> tasks, unfinished;
  };

  // It is on the heap so that a forked child can abandon it.
  struct Crew {
    std::vector<std::thread> workers;
    std::mutex mutex;
    std::condition_variable wake;
  };

  uint64_t finished() const { return cursor_.load(std::memory_order_acquire) >> kTaskBits; }
  bool run_one_task();
  void wake_workers();
  void work();

  const int threads_;
  const pid_t process_;
  std::vector<Stage> stages_;
  std::unique_ptr<Crew> crew_;
  uint64_t released_ = 0;                        // Stages whose closures have been dropped.
  alignas(64) std::atomic<uint64_t> cursor_{0};  // The running stage, and its next free task.
  alignas(64) std::atomic<uint64_t> submitted_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false}, out_of_memory_{false};
};

}  // namespace fd
