// CHECK-LABEL: @same_input
// CHECK: "anychip.weight"() {key = "q+1"{{.*}} -> !torch.vtensor<[8,4],f32>
// CHECK: %[[BOTH:.*]] = torch.operator "anychip.linear"
// CHECK-NOT: anychip.linear
// CHECK: torch.aten.slice.Tensor %[[BOTH]], %int1{{.*}}, %int0, %int4,
// CHECK: torch.aten.slice.Tensor %[[BOTH]], %int1{{.*}}, %int4{{.*}}, %int8,
!t = !torch.vtensor<[4,4],f32>
func.func @same_input(%x: !t) -> (!t, !t) {
  %none = torch.constant.none
  %q = torch.operator "anychip.weight"() {key = "q"} : () -> !t
  %k = torch.operator "anychip.weight"() {key = "k"} : () -> !t
  %a = torch.operator "anychip.linear"(%x, %q, %none, %none) : (!t, !t, !torch.none, !torch.none) -> !t
  %b = torch.operator "anychip.linear"(%x, %k, %none, %none) : (!t, !t, !torch.none, !torch.none) -> !t
  return %a, %b : !t, !t
}

// -----
// CHECK-LABEL: @weight_is_read_elsewhere
// CHECK-NOT: slice
!t = !torch.vtensor<[4,4],f32>
func.func @weight_is_read_elsewhere(%x: !t) -> (!t, !t, !t) {
  %none = torch.constant.none
  %q = torch.operator "anychip.weight"() {key = "q"} : () -> !t
  %k = torch.operator "anychip.weight"() {key = "k"} : () -> !t
  %a = torch.operator "anychip.linear"(%x, %q, %none, %none) : (!t, !t, !torch.none, !torch.none) -> !t
  %b = torch.operator "anychip.linear"(%x, %k, %none, %none) : (!t, !t, !torch.none, !torch.none) -> !t
  return %a, %b, %k : !t, !t, !t
}

// -----
// CHECK-LABEL: @one_has_no_bias
// CHECK: "anychip.weight"() {key = "q+1"{{.*}} -> !torch.vtensor<[8,4],f32>
// CHECK: "anychip.weight"() {key = "b+0"{{.*}} -> !torch.vtensor<[8],f32>
// CHECK: %[[Q:.*]] = torch.aten.slice.Tensor %{{.*}}, %int1{{.*}}, %int0, %int4,
// CHECK: %[[K:.*]] = torch.aten.slice.Tensor
// CHECK: return %[[K]], %[[Q]]
!t = !torch.vtensor<[4,4],f32>
!row = !torch.vtensor<[4],f32>
func.func @one_has_no_bias(%x: !t) -> (!t, !t) {
  %none = torch.constant.none
  %q = torch.operator "anychip.weight"() {key = "q"} : () -> !t
  %k = torch.operator "anychip.weight"() {key = "k"} : () -> !t
  %bias = torch.operator "anychip.weight"() {key = "b"} : () -> !row
  %a = torch.operator "anychip.linear"(%x, %k, %none, %none) : (!t, !t, !torch.none, !torch.none) -> !t
  %b = torch.operator "anychip.linear"(%x, %q, %bias, %none) : (!t, !t, !row, !torch.none) -> !t
  return %a, %b : !t, !t
}

// -----
// Only the two layers on one side of the branch are joined.
// CHECK-LABEL: @in_branches
// CHECK: "anychip.linear"{{.*}} -> !torch.vtensor<[4,4],f32>
// CHECK: torch.prim.If
// CHECK: "anychip.weight"() {key = "k+1"{{.*}} -> !torch.vtensor<[8,4],f32>
// CHECK: else
// CHECK-NEXT: "anychip.linear"{{.*}} -> !torch.vtensor<[4,4],f32>
!t = !torch.vtensor<[4,4],f32>
func.func @in_branches(%x: !t, %which: !torch.bool) -> (!t, !t) {
  %none = torch.constant.none
  %q = torch.operator "anychip.weight"() {key = "q"} : () -> !t
  %k = torch.operator "anychip.weight"() {key = "k"} : () -> !t
  %v = torch.operator "anychip.weight"() {key = "v"} : () -> !t
  %o = torch.operator "anychip.weight"() {key = "o"} : () -> !t
  %a = torch.operator "anychip.linear"(%x, %q, %none, %none) : (!t, !t, !torch.none, !torch.none) -> !t
  %y:2 = torch.prim.If %which -> (!t, !t) {
    %b = torch.operator "anychip.linear"(%x, %k, %none, %none) : (!t, !t, !torch.none, !torch.none) -> !t
    %c = torch.operator "anychip.linear"(%x, %v, %none, %none) : (!t, !t, !torch.none, !torch.none) -> !t
    torch.prim.If.yield %b, %c : !t, !t
  } else {
    %d = torch.operator "anychip.linear"(%x, %o, %none, %none) : (!t, !t, !torch.none, !torch.none) -> !t
    torch.prim.If.yield %a, %d : !t, !t
  }
  return %y#0, %y#1 : !t, !t
}
