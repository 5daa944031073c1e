// CHECK-LABEL: @after_a_layer
// CHECK: %[[Y:.*]] = torch.operator "anychip.linear"{{.*}} -> !torch.vtensor<[4,4],f32>
// CHECK: %[[G:.*]] = torch.operator "anychip.weight"() {key = "gain.f32"{{.*}} -> !torch.vtensor<[4],f32>
// CHECK: "anychip.norm"(%[[Y]], %[[G]], {{.*}} -> !torch.vtensor<[4,4],bf16>
!t = !torch.vtensor<[4,4],bf16>
!w = !torch.vtensor<[4],bf16>
func.func @after_a_layer(%x: !t, %w: !t) -> !t {
  %none = torch.constant.none
  %gain = torch.operator "anychip.weight"() {key = "gain"} : () -> !w
  %y = torch.operator "anychip.linear"(%x, %w, %none, %x) : (!t, !t, !torch.none, !t) -> !t
  %n = torch.operator "anychip.norm"(%y, %gain, %none) {centered = true, epsilon = 1.0e-5} : (!t, !w, !torch.none) -> !t
  return %n : !t
}

// -----
// CHECK-LABEL: @read_twice_with_a_given_gain
// CHECK-NOT: f32
!t = !torch.vtensor<[4,4],bf16>
!w = !torch.vtensor<[4],bf16>
func.func @read_twice_with_a_given_gain(%x: !t, %w: !t, %gain: !w) -> (!t, !t) {
  %none = torch.constant.none
  %bias = torch.operator "anychip.weight"() {key = "bias"} : () -> !w
  %y = torch.operator "anychip.linear"(%x, %w, %none, %x) : (!t, !t, !torch.none, !t) -> !t
  %n = torch.operator "anychip.norm"(%y, %gain, %bias) {centered = true, epsilon = 1.0e-5} : (!t, !w, !w) -> !t
  return %n, %y : !t, !t
}
