#include "stream.h"

#include <unistd.h>

#include <chrono>
#include <stdexcept>

namespace fd {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the engine's pause between two steps, so that decoding never waits for a wake-up.
constexpr auto kStayAwake = std::chrono::milliseconds(2);

// Spins for some microseconds, then yields: another thread may hold the task that we wait for.
void pause(int attempt) {
  if (attempt > 400) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Stream::Stream(int threads)
    : threads_(threads), process_(getpid()), stages_(kSlots), crew_(std::make_unique<Crew>()) {
  try {
    for (int i = 1; i < threads; ++i) crew_->workers.emplace_back([this] { work(); });
  } catch (...) {
    stop();
    throw;
  }
}

Stream::~Stream() { stop(); }

void Stream::stop() {
  if (stopping_.exchange(true)) return;
  if (getpid() != process_) {  // A forked child has none of the workers, and must not join them.
    static_cast<void>(crew_.release());
    return;
  }
  wake_workers();
  for (std::thread& worker : crew_->workers) worker.join();
}

void Stream::submit(int tasks, std::function<void(int)> run) {
  if (tasks <= 0) return;
  if (tasks >= 1 << kTaskBits) throw std::length_error("too many rows for one operation");
  const uint64_t index = mark();
  if (index - released_ == kSlots) wait(released_ + kSlots / 2);
  Stage& stage = stages_[index % kSlots];
  stage.run = std::move(run);
  stage.tasks.store(tasks, std::memory_order_relaxed);
  stage.unfinished.store(tasks, std::memory_order_relaxed);
  submitted_.store(index + 1);
  if (sleepers_.load() > 0 && getpid() == process_) wake_workers();
}

void Stream::wake_workers() {
  {  // A worker that has just found nothing to do holds the lock until it sleeps.
    std::lock_guard lock(crew_->mutex);
  }
  crew_->wake.notify_all();
}

void Stream::wait(uint64_t mark) {
  for (int attempt = 0; finished() < mark;) {
    attempt = run_one_task() ? 0 : attempt + 1;
    if (attempt) pause(attempt);
  }
  for (; released_ < mark; ++released_) stages_[released_ % kSlots].run = nullptr;
  if (out_of_memory_.exchange(false)) throw std::bad_alloc();
}

bool Stream::run_one_task() {
  uint64_t cursor = cursor_.load(std::memory_order_acquire);
  const uint64_t index = cursor >> kTaskBits;
  const int task = cursor & ((1 << kTaskBits) - 1);
  if (index >= submitted_.load(std::memory_order_acquire)) return false;
  Stage& stage = stages_[index % kSlots];
  if (task >= stage.tasks.load(std::memory_order_relaxed)) return false;
  if (!cursor_.compare_exchange_weak(cursor, cursor + 1, std::memory_order_acq_rel)) return true;
  try {
    stage.run(task);
  } catch (const std::bad_alloc&) {
    out_of_memory_ = true;
  }
  if (stage.unfinished.fetch_sub(1, std::memory_order_acq_rel) == 1)
    cursor_.store((index + 1) << kTaskBits, std::memory_order_release);
  return true;
}

void Stream::work() {
  Clock::time_point since;
  for (int attempt = 0; !stopping_.load(std::memory_order_relaxed);) {
    if (run_one_task()) {
      attempt = 0;
      continue;
    }
    if (attempt++ == 0) since = Clock::now();
    pause(attempt);
    if (attempt % 64 == 0 && idle() && Clock::now() - since > kStayAwake) {
      std::unique_lock lock(crew_->mutex);
      ++sleepers_;
      crew_->wake.wait(lock, [this] { return stopping_ || !idle(); });
      --sleepers_;
      attempt = 0;
    }
  }
}

}  // namespace fd
