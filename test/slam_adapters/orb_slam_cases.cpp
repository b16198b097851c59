// Tests the header against fakes that have only the members of ORB-SLAM that it uses.

#include <cassert>
#include <set>
#include <string>
#include <thread>

#include "denseloop_ros/orb_slam_loops.hpp"

using denseloop_ros::OrbSlamLoops;
using Ids = std::vector<unsigned long>;

struct Map;

struct KeyFrame {
  unsigned long mnId;
  double mTimeStamp;
  Map* map;
  bool bad;
  std::set<KeyFrame*> covisible;
  bool isBad() { return bad; }
  Map* GetMap() { return map; }
  std::set<KeyFrame*> GetConnectedKeyFrames() { return covisible; }
};

struct Map {
  std::vector<KeyFrame*> keyframes;
  bool bad = false;
  bool IsBad() { return bad; }
  std::vector<KeyFrame*> GetAllKeyFrames() { return {keyframes.rbegin(), keyframes.rend()}; }
};

struct Header {
  struct {
    int sec;
    unsigned nanosec;
  } stamp;
};

struct Message {
  Header header, match_header;
  std::string query_robot, match_robot;
  long query_session, match_session;
};

Message make_message(int query_stamp_s, int match_stamp_s, long query_session, long match_session) {
  return {{{query_stamp_s, 0}}, {{match_stamp_s, 0}}, "a", "a", query_session, match_session};
}

Ids get_ids(const std::vector<KeyFrame*>& keyframes) {
  Ids ids;
  for (KeyFrame* keyframe : keyframes) ids.push_back(keyframe->mnId);
  return ids;
}

using LoopAndMergeIds = std::pair<Ids, Ids>;

// Keyframe n has the stamp 1000 + n. Those before `second_map_id` are in `first_map`.
struct FakeSlam {
  Map first_map, map;
  std::deque<KeyFrame> keyframes;
  OrbSlamLoops loops;

  explicit FakeSlam(unsigned long second_map_id = 0) {
    for (unsigned long id = 0; id < 300; ++id) {
      Map* owner = id < second_map_id ? &first_map : &map;
      keyframes.push_back(KeyFrame{id, 1000.0 + id, owner, false, {}});
      owner->keyframes.push_back(&keyframes.back());
    }
  }
  std::vector<Map*> GetAllMaps() { return {&first_map, &map}; }

  // Makes the stamps jump back, so that keyframe `first_id` has `stamp_s`.
  void restart_stamps(unsigned long first_id, double stamp_s) {
    for (auto id = first_id; id < keyframes.size(); ++id) {
      keyframes[id].mTimeStamp = stamp_s + (id - first_id);
    }
  }
  Ids get_candidates(int current_id, std::vector<KeyFrame*> candidates = {}) {
    loops.offer(&keyframes[current_id], &map, candidates);
    return get_ids(candidates);
  }
  LoopAndMergeIds get_atlas_candidates(int current_id) {
    std::vector<KeyFrame*> loop_candidates, merge_candidates;
    loops.offer(&keyframes[current_id], this, loop_candidates, merge_candidates);
    return {get_ids(loop_candidates), get_ids(merge_candidates)};
  }
};

void test_stamps_select_nearest_keyframe() {
  FakeSlam slam;
  assert(slam.get_candidates(60).empty());
  slam.loops.add(1060.2, 1010.4);
  slam.loops.add(1060.3, 1020.6);
  slam.loops.add(1060.4, 999.0);
  assert((slam.get_candidates(60) == Ids{10, 21, 0}));
}

void test_late_loop_offers_prediction_and_match_on_ten_keyframes_after_arrival() {
  for (unsigned long lag : {4, 20, 60}) {
    FakeSlam slam;
    slam.loops.add(1200, 1010);
    for (auto step = lag; step < lag + 10; ++step) {
      assert((slam.get_candidates(200 + step) == Ids{10 + step, 10}));
    }
    assert(slam.get_candidates(200 + lag + 10).empty());
  }
}

void test_loop_beyond_maximum_lag_is_not_offered() {
  FakeSlam slam;
  slam.loops.add(1150, 1010);
  assert(slam.get_candidates(251).empty());
}

// Keyframe 200 + n overlaps 100 + n * rate, and each loop arrives 20 keyframes after its query.
// ORB-SLAM2 needs a candidate that overlaps the current keyframe on four consecutive keyframes.
void test_late_loops_give_consecutive_overlapping_candidates_at_any_rate() {
  for (double rate : {1.0, 0.5, 2.0, -1.0}) {
    FakeSlam slam;
    for (int id = 1; id < 200; id += 3) slam.keyframes[id].bad = true;
    int consecutive_count = 0;
    for (int step = 20; step < 34; ++step) {
      slam.loops.add(1200 + (step - 20), 1100 + (step - 20) * rate);
      const Ids ids = slam.get_candidates(200 + step);
      const bool overlaps = std::any_of(ids.begin(), ids.end(), [&](unsigned long id) {
        return std::abs(id - (100 + step * rate)) <= 4;
      });
      consecutive_count = overlaps ? consecutive_count + 1 : 0;
    }
    assert(consecutive_count >= 4);
  }
}

void test_loop_to_another_visit_does_not_change_match_rate() {
  FakeSlam slam;
  slam.loops.add(1195, 1120);
  slam.loops.add(1200, 1010);
  assert((slam.get_candidates(220) == Ids{30, 10, 145}));
}

void test_prediction_outside_segment_is_not_offered() {
  FakeSlam slam;
  slam.restart_stamps(100, 0);
  slam.loops.add(100, 1095);
  assert(slam.get_candidates(220) == Ids{95});
}

void test_early_loop_waits_for_its_keyframe() {
  FakeSlam slam;
  slam.loops.add(1060, 1010);
  for (int id = 40; id < 59; ++id) assert(slam.get_candidates(id).empty());
  assert(slam.get_candidates(60) == Ids{10});
}

void test_culled_keyframe_is_replaced_by_its_neighbor() {
  FakeSlam slam;
  slam.loops.add(1060, 1010.1);
  slam.keyframes[10].bad = slam.keyframes[60].bad = true;
  assert(slam.get_candidates(61) == Ids{11});
  for (int id = 0; id < 25; ++id) slam.keyframes[id].bad = true;
  assert(slam.get_candidates(61).empty());
}

void test_covisible_current_and_newer_keyframes_are_omitted() {
  FakeSlam slam;
  slam.keyframes[60].covisible = {&slam.keyframes[10]};
  for (double match_stamp_s : {1010, 1060, 1061, 1030}) slam.loops.add(1060, match_stamp_s);
  assert(slam.get_candidates(60) == Ids{30});
}

void test_existing_candidates_are_kept_and_at_most_three_are_offered() {
  FakeSlam slam;
  for (int i = 0; i < 9; ++i) slam.loops.add(1052 + i, 1002 + i);
  assert((slam.get_candidates(60, {&slam.keyframes[40], &slam.keyframes[9]}) == Ids{40, 9, 10, 8}));
}

void test_reset_map_gets_no_candidates() {
  FakeSlam slam;
  slam.loops.add(1060, 1010);
  slam.loops.add(1060, NAN);
  slam.map.keyframes.clear();
  assert(slam.get_candidates(60).empty());
}

void test_match_in_another_map_is_merge_candidate() {
  FakeSlam slam(20);
  slam.loops.add(1060, 1010);
  slam.loops.add(1060, 1035);
  assert((slam.get_atlas_candidates(60) == LoopAndMergeIds{{35}, {10}}));
  slam.first_map.bad = true;
  slam.keyframes[20].bad = true;
  assert((slam.get_atlas_candidates(60) == LoopAndMergeIds{{35}, {}}));
}

void test_overlapping_stamps_give_candidate_in_each_map_if_sessions_are_unknown() {
  FakeSlam slam(100);
  slam.restart_stamps(100, 1000.5);
  slam.loops.add(1059.1, 1020.1);  // Both stamps are nearest to keyframes of the first map.
  assert((slam.get_atlas_candidates(159) == LoopAndMergeIds{{120}, {20}}));
}

void test_sessions_resolve_overlapping_stamps_before_and_after_merge() {
  for (unsigned long second_map_id : {100, 0}) {
    FakeSlam slam(second_map_id);
    slam.restart_stamps(100, 1000);
    slam.loops.add(make_message(1059, 1020, 1, 0));
    slam.loops.add(make_message(1059, 1030, 1, 1));
    const auto expected =
        second_map_id ? LoopAndMergeIds{{130}, {20}} : LoopAndMergeIds{{20, 130}, {}};
    assert(slam.get_atlas_candidates(159) == expected);
  }
}

void test_sessions_are_ignored_if_stamp_is_unambiguous() {
  FakeSlam slam(100);
  slam.restart_stamps(100, 1098);
  slam.loops.add(make_message(1158, 1095, 1, 1));
  slam.loops.add(make_message(1158, 1118, 1, 0));
  assert((slam.get_atlas_candidates(160) == LoopAndMergeIds{{120}, {95}}));
}

void test_time_jump_discards_only_older_loops() {
  FakeSlam slam(100);
  slam.restart_stamps(100, 1000);
  slam.loops.add(make_message(1090, 1010, 0, 0));
  assert((slam.get_atlas_candidates(90) == LoopAndMergeIds{{10}, {}}));
  slam.loops.add(make_message(1012, 1050, 1, 0));
  assert((slam.get_atlas_candidates(112) == LoopAndMergeIds{{}, {50}}));
  for (int id = 113; id < 122; ++id) slam.get_atlas_candidates(id);
  assert(slam.get_atlas_candidates(190) == LoopAndMergeIds());
}

void test_message_stamps_are_read_and_other_robots_ignored() {
  FakeSlam slam;
  slam.loops.add(Message{{{1060, 0}}, {{1010, 900000000}}, "a", "a", 0, 0});
  slam.loops.add(Message{{{1060, 0}}, {{1030, 0}}, "a", "b", 0, 0});
  assert(slam.get_candidates(60) == Ids{11});
}

void test_oldest_loops_are_evicted_while_another_thread_offers() {
  FakeSlam slam;
  slam.loops.add(1060, 1010);
  std::thread subscriber([&] {
    for (int i = 0; i < 20000; ++i) slam.loops.add(1090, 1020);
  });
  for (int i = 0; i < 20; ++i) slam.get_candidates(50);
  subscriber.join();
  assert(slam.get_candidates(60).empty() && slam.get_candidates(90) == Ids{20});
}

int main() {
  test_stamps_select_nearest_keyframe();
  test_late_loop_offers_prediction_and_match_on_ten_keyframes_after_arrival();
  test_loop_beyond_maximum_lag_is_not_offered();
  test_late_loops_give_consecutive_overlapping_candidates_at_any_rate();
  test_loop_to_another_visit_does_not_change_match_rate();
  test_prediction_outside_segment_is_not_offered();
  test_early_loop_waits_for_its_keyframe();
  test_culled_keyframe_is_replaced_by_its_neighbor();
  test_covisible_current_and_newer_keyframes_are_omitted();
  test_existing_candidates_are_kept_and_at_most_three_are_offered();
  test_reset_map_gets_no_candidates();
  test_match_in_another_map_is_merge_candidate();
  test_overlapping_stamps_give_candidate_in_each_map_if_sessions_are_unknown();
  test_sessions_resolve_overlapping_stamps_before_and_after_merge();
  test_sessions_are_ignored_if_stamp_is_unambiguous();
  test_time_jump_discards_only_older_loops();
  test_message_stamps_are_read_and_other_robots_ignored();
  test_oldest_loops_are_evicted_while_another_thread_offers();
}
