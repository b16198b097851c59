// Offers Dense-Loop's loops to ORB-SLAM2 and ORB-SLAM3 as candidates for their geometric check.
// It is C++11 and includes neither ROS nor ORB-SLAM. See docs/back-ends.md.

#ifndef DENSELOOP_ROS__ORB_SLAM_LOOPS_HPP_
#define DENSELOOP_ROS__ORB_SLAM_LOOPS_HPP_

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <deque>
#include <limits>
#include <mutex>
#include <utility>
#include <vector>

namespace denseloop_ros {

class OrbSlamLoops {
 public:
  // Returns the instance that the subscription and the loop-closing thread share.
  static OrbSlamLoops& shared() {
    static OrbSlamLoops instance;
    return instance;
  }

  // Adds a denseloop_ros::msg::LoopClosure. Any thread may call it.
  template <class Message>
  void add(const Message& loop) {
    // Another robot's stamps identify no local keyframe.
    if (loop.query_robot != loop.match_robot) return;
    add_loop(convert_to_seconds(loop.header.stamp), convert_to_seconds(loop.match_header.stamp),
             loop.query_session == loop.match_session ? Sessions::kSame : Sessions::kDifferent);
  }

  // Adds a loop by the stamps that ORB-SLAM was given with its two images.
  void add(double query_stamp_s, double match_stamp_s) {
    add_loop(query_stamp_s, match_stamp_s, Sessions::kUnknown);
  }

  // ORB-SLAM2: appends to the `candidates` from its keyframe database. Call it once per keyframe.
  template <class KeyFrame, class Map>
  void offer(KeyFrame* current, Map* map, std::vector<KeyFrame*>& candidates) {
    for (KeyFrame* candidate : select_candidates(current, map->GetAllKeyFrames())) {
      append_unique(candidates, candidate);
    }
  }

  // ORB-SLAM3: a candidate in another map of `atlas` is appended to `merge_candidates`.
  template <class KeyFrame, class Atlas>
  void offer(KeyFrame* current, Atlas* atlas, std::vector<KeyFrame*>& loop_candidates,
             std::vector<KeyFrame*>& merge_candidates) {
    std::vector<KeyFrame*> keyframes;
    for (auto* map : atlas->GetAllMaps()) {
      if (map->IsBad()) continue;
      const std::vector<KeyFrame*> map_keyframes = map->GetAllKeyFrames();
      keyframes.insert(keyframes.end(), map_keyframes.begin(), map_keyframes.end());
    }
    for (KeyFrame* candidate : select_candidates(current, keyframes)) {
      const bool is_in_current_map = candidate->GetMap() == current->GetMap();
      append_unique(is_in_current_map ? loop_candidates : merge_candidates, candidate);
    }
  }

 private:
  // Whether a loop's query and match are of one session. A backward time jump starts a session.
  enum class Sessions { kSame, kDifferent, kUnknown };

  struct Loop {
    double query_stamp_s, match_stamp_s;
    Sessions sessions;
    int offer_count;
    bool predates_last_offer;
  };

  // Keyframes whose ids and stamps both increase. A backward time jump starts the next segment, so
  // a stamp is unique only within one. Maps cannot serve for this: merging mixes their stamps.
  template <class KeyFrame>
  using Segment = std::vector<KeyFrame*>;

  // A loop as ORB-SLAM's keyframes. `segment` contains `match`.
  template <class KeyFrame>
  struct KeyframePair {
    KeyFrame *query, *match;
    const Segment<KeyFrame>* segment;
    bool is_active;  // Expired pairs still count for `estimate_match_rate`.
  };

  // Distances in keyframes are differences of ORB-SLAM's `mnId`, which culling leaves unchanged.
  static constexpr std::size_t kMaxLoopCount = 1024;
  static constexpr std::size_t kMaxCandidateCount = 3;  // Each costs ORB-SLAM a Sim(3) check.
  // ORB-SLAM2 needs consistent candidates on four consecutive keyframes, so a loop is offered
  // repeatedly. The count starts at its arrival, however late that is.
  static constexpr int kMaxOfferCount = 10;
  // The detector's 20 keyframes of delay, if ORB-SLAM makes up to five for each of them.
  static constexpr double kMaxLagKeyframes = 100;
  static constexpr double kMaxStampErrorS = 10;
  static constexpr double kMaxPredictionErrorKeyframes = 10;
  // Loops are of one revisit if their queries are within this window and their rate is plausible.
  static constexpr double kRateWindowKeyframes = 30;
  static constexpr double kMaxMatchRate = 4;
  static constexpr double kRatePriorWeight = 4;  // That of one loop two keyframes away.

  void add_loop(double query_stamp_s, double match_stamp_s, Sessions sessions) {
    if (!std::isfinite(query_stamp_s) || !std::isfinite(match_stamp_s)) return;
    std::lock_guard<std::mutex> lock(mutex_);
    loops_.push_back(Loop{query_stamp_s, match_stamp_s, sessions, 0, false});
    if (loops_.size() > kMaxLoopCount) loops_.pop_front();
  }

  // Returns the keyframes that may overlap `current`, those of the nearest query first.
  // No pointer is kept between calls, so culling and resets leave nothing dangling.
  template <class KeyFrame>
  std::vector<KeyFrame*> select_candidates(KeyFrame* current, std::vector<KeyFrame*> keyframes) {
    const auto segments = split_into_segments(current, std::move(keyframes));
    const auto pairs = resolve_loops(current, segments);
    const auto covisible = current->GetConnectedKeyFrames();
    std::vector<KeyFrame*> candidates;
    for (const auto& pair : pairs) {
      if (!pair.is_active) continue;
      // ORB-SLAM verifies a candidate against `current`, which may no longer overlap a late loop's
      // match. The match itself is offered too, in case the camera has not moved on.
      for (KeyFrame* candidate : {predict_match(current, pair, pairs), pair.match}) {
        if (!candidate || candidate->mnId >= current->mnId || covisible.count(candidate)) continue;
        append_unique(candidates, candidate);
        if (candidates.size() == kMaxCandidateCount) return candidates;
      }
    }
    return candidates;
  }

  // Returns the segments of the `keyframes` that are not culled. The last is that of `current`.
  template <class KeyFrame>
  static std::vector<Segment<KeyFrame>> split_into_segments(KeyFrame* current,
                                                            std::vector<KeyFrame*> keyframes) {
    std::sort(keyframes.begin(), keyframes.end(),
              [](KeyFrame* a, KeyFrame* b) { return a->mnId < b->mnId; });
    std::vector<Segment<KeyFrame>> segments;
    for (KeyFrame* keyframe : keyframes) {
      if (keyframe->isBad()) continue;
      if (segments.empty() || keyframe->mTimeStamp < segments.back().back()->mTimeStamp) {
        if (keyframe->mnId > current->mnId) break;
        segments.emplace_back();
      }
      segments.back().push_back(keyframe);
    }
    return segments;
  }

  // Returns the recent loops as keyframe pairs, by the time from their query to `current`.
  // It counts one offer of each loop whose query ORB-SLAM has reached.
  template <class KeyFrame>
  std::vector<KeyframePair<KeyFrame>> resolve_loops(
      KeyFrame* current, const std::vector<Segment<KeyFrame>>& segments) {
    std::vector<KeyframePair<KeyFrame>> pairs;
    if (segments.empty()) return pairs;
    const double stamp_s = current->mTimeStamp;
    std::lock_guard<std::mutex> lock(mutex_);
    discard_loops_before_time_jump(stamp_s);
    for (Loop& loop : loops_) {
      KeyFrame* query = find_by_stamp(segments.back(), loop.query_stamp_s);
      if (!query || query->mnId > current->mnId + 1) continue;
      if (subtract_ids(current, query) > kMaxLagKeyframes) continue;
      const bool is_active = loop.offer_count < kMaxOfferCount;
      loop.offer_count += is_active;
      for (const Segment<KeyFrame>* segment : select_match_segments(loop, segments)) {
        pairs.push_back({query, find_by_stamp(*segment, loop.match_stamp_s), segment, is_active});
      }
    }
    std::stable_sort(pairs.begin(), pairs.end(),
                     [stamp_s](const KeyframePair<KeyFrame>& a, const KeyframePair<KeyFrame>& b) {
                       return compute_stamp_error(a.query, stamp_s) <
                              compute_stamp_error(b.query, stamp_s);
                     });
    return pairs;
  }

  // After a backward time jump, the stamps of older queries would select unrelated keyframes.
  void discard_loops_before_time_jump(double stamp_s) {
    while (stamp_s < last_offer_stamp_s_ && !loops_.empty() && loops_.front().predates_last_offer) {
      loops_.pop_front();
    }
    last_offer_stamp_s_ = stamp_s;
    for (Loop& loop : loops_) loop.predates_last_offer = true;
  }

  // Returns the segments that may contain the match of `loop`. Each has a keyframe near its stamp.
  template <class KeyFrame>
  static std::vector<const Segment<KeyFrame>*> select_match_segments(
      const Loop& loop, const std::vector<Segment<KeyFrame>>& segments) {
    const double stamp_s = loop.match_stamp_s;
    std::vector<const Segment<KeyFrame>*> spanning, nearest;
    double min_error_s = std::numeric_limits<double>::infinity();
    for (const auto& segment : segments) {
      KeyFrame* keyframe = find_by_stamp(segment, stamp_s);
      if (!keyframe) continue;
      if (segment.front()->mTimeStamp <= stamp_s && stamp_s <= segment.back()->mTimeStamp) {
        spanning.push_back(&segment);
      } else if (compute_stamp_error(keyframe, stamp_s) < min_error_s) {
        min_error_s = compute_stamp_error(keyframe, stamp_s);
        nearest = {&segment};
      }
    }
    // The sessions only resolve an ambiguity: they also change at a reset of the detector, and do
    // not change for one stamp that is out of order.
    if (spanning.size() > 1 && spanning.back() == &segments.back()) {
      if (loop.sessions == Sessions::kSame) return {spanning.back()};
      if (loop.sessions == Sessions::kDifferent) spanning.pop_back();
    }
    return spanning.empty() ? nearest : spanning;
  }

  // Returns the keyframe that is as far from `pair.match` as `current` is from `pair.query`, or
  // null if the segment has none there.
  template <class KeyFrame>
  static KeyFrame* predict_match(KeyFrame* current, const KeyframePair<KeyFrame>& pair,
                                 const std::vector<KeyframePair<KeyFrame>>& pairs) {
    const double lag = subtract_ids(current, pair.query);
    if (lag <= 0) return pair.match;
    const double offset = lag * estimate_match_rate(pair, pairs);
    const double id = static_cast<double>(pair.match->mnId) + offset;
    return find_nearest(*pair.segment, id, kMaxPredictionErrorKeyframes,
                        [](KeyFrame* keyframe) { return static_cast<double>(keyframe->mnId); });
  }

  // Returns the match keyframes per query keyframe around `anchor`, negative for a revisit in
  // reverse. It is a least-squares slope through `anchor`, with a prior of 1.
  template <class KeyFrame>
  static double estimate_match_rate(const KeyframePair<KeyFrame>& anchor,
                                    const std::vector<KeyframePair<KeyFrame>>& pairs) {
    double product_sum = kRatePriorWeight, square_sum = kRatePriorWeight;
    for (const auto& pair : pairs) {
      const double query_offset = subtract_ids(pair.query, anchor.query);
      const double match_offset = subtract_ids(pair.match, anchor.match);
      if (pair.segment == anchor.segment && std::abs(query_offset) <= kRateWindowKeyframes &&
          std::abs(match_offset) <= kMaxMatchRate * std::abs(query_offset)) {
        product_sum += query_offset * match_offset;
        square_sum += query_offset * query_offset;
      }
    }
    return product_sum / square_sum;
  }

  template <class KeyFrame>
  static KeyFrame* find_by_stamp(const Segment<KeyFrame>& segment, double stamp_s) {
    return find_nearest(segment, stamp_s, kMaxStampErrorS,
                        [](KeyFrame* keyframe) { return keyframe->mTimeStamp; });
  }

  // Returns the keyframe whose `get_key` is nearest to `key`, or null beyond `max_error`.
  // `get_key` must increase along `segment`, which is never empty.
  template <class KeyFrame, class GetKey>
  static KeyFrame* find_nearest(const Segment<KeyFrame>& segment, double key, double max_error,
                                GetKey get_key) {
    const auto compute_error = [&](KeyFrame* k) { return std::abs(get_key(k) - key); };
    auto best = std::partition_point(segment.begin(), segment.end() - 1,
                                     [&](KeyFrame* k) { return get_key(k) < key; });
    if (best != segment.begin() && compute_error(best[-1]) < compute_error(*best)) --best;
    return compute_error(*best) <= max_error ? *best : nullptr;
  }

  template <class KeyFrame>
  static double compute_stamp_error(KeyFrame* keyframe, double stamp_s) {
    return std::abs(keyframe->mTimeStamp - stamp_s);
  }

  template <class KeyFrame>
  static double subtract_ids(KeyFrame* a, KeyFrame* b) {
    return static_cast<double>(a->mnId) - static_cast<double>(b->mnId);
  }

  template <class KeyFrame>
  static void append_unique(std::vector<KeyFrame*>& list, KeyFrame* keyframe) {
    if (std::find(list.begin(), list.end(), keyframe) == list.end()) list.push_back(keyframe);
  }

  template <class Time>
  static double convert_to_seconds(const Time& time) {
    return time.sec + time.nanosec * 1e-9;
  }

  std::mutex mutex_;
  std::deque<Loop> loops_;
  double last_offer_stamp_s_ = -std::numeric_limits<double>::infinity();
};

}  // namespace denseloop_ros

#endif  // DENSELOOP_ROS__ORB_SLAM_LOOPS_HPP_
