// CHECK-LABEL: func.func @does_an_rms_norm
// CHECK: %[[N:.*]] = torch.operator "anychip.norm"
// CHECK: torch.operator "anychip.linear"(%[[N]]
// CHECK: %[[X:.*]] = torch_c.to_builtin_tensor %arg0 :
// CHECK: flow.dispatch @{{.*}}hopper_gemv{{.*}}(%[[X]],
!x = !torch.vtensor<[?,8],bf16>
!w = !torch.vtensor<[8,8],bf16>
func.func @does_an_rms_norm(%x: !x {anychip.shape = "n, 8"}) -> !x {
  %none = torch.constant.none
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !w
  %n = torch.operator "anychip.norm"(%x, %none, %none) {anychip.shape = "n, 8", epsilon = 0.5, centered = false} : (!x, !torch.none, !torch.none) -> !x
  %y = torch.operator "anychip.linear"(%n, %w, %none, %none) {anychip.shape = "n, 8"} : (!x, !w, !torch.none, !torch.none) -> !x
  return %y : !x
}

// -----
// CHECK-LABEL: func.func @leaves_a_layer_norm
// CHECK: %[[N:.*]] = torch.operator "anychip.norm"
// CHECK: torch.operator "anychip.linear"(%[[N]]
// CHECK: %[[X:.*]] = torch_c.to_builtin_tensor %[[N]] :
// CHECK: flow.dispatch @{{.*}}hopper_gemv{{.*}}(%[[X]],
!x = !torch.vtensor<[?,8],bf16>
!w = !torch.vtensor<[8,8],bf16>
func.func @leaves_a_layer_norm(%x: !x {anychip.shape = "n, 8"}) -> !x {
  %none = torch.constant.none
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !w
  %n = torch.operator "anychip.norm"(%x, %none, %none) {anychip.shape = "n, 8", epsilon = 0.5, centered = true} : (!x, !torch.none, !torch.none) -> !x
  %y = torch.operator "anychip.linear"(%n, %w, %none, %none) {anychip.shape = "n, 8"} : (!x, !w, !torch.none, !torch.none) -> !x
  return %y : !x
}

// -----
// CHECK-LABEL: func.func @leaves_a_shared_norm
// CHECK: %[[N:.*]] = torch.operator "anychip.norm"
// CHECK: torch.operator "anychip.linear"(%[[N]]
// CHECK: %[[X:.*]] = torch_c.to_builtin_tensor %[[N]] :
// CHECK: flow.dispatch @{{.*}}hopper_gemv{{.*}}(%[[X]],
!x = !torch.vtensor<[?,8],bf16>
!w = !torch.vtensor<[8,8],bf16>
func.func @leaves_a_shared_norm(%x: !x {anychip.shape = "n, 8"}) -> (!x, !x) {
  %none = torch.constant.none
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !w
  %n = torch.operator "anychip.norm"(%x, %none, %none) {anychip.shape = "n, 8", epsilon = 0.5, centered = false} : (!x, !torch.none, !torch.none) -> !x
  %y = torch.operator "anychip.linear"(%n, %w, %none, %none) {anychip.shape = "n, 8"} : (!x, !w, !torch.none, !torch.none) -> !x
  return %y, %n : !x, !x
}

// -----
// CHECK-LABEL: func.func @fixed_rows
// CHECK-NOT: flow.dispatch
!x = !torch.vtensor<[4,8],bf16>
!w = !torch.vtensor<[8,8],bf16>
func.func @fixed_rows(%x: !x) -> !x {
  %none = torch.constant.none
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !w
  %n = torch.operator "anychip.norm"(%x, %none, %none) {epsilon = 0.5, centered = false} : (!x, !torch.none, !torch.none) -> !x
  %y = torch.operator "anychip.linear"(%n, %w, %none, %none) : (!x, !w, !torch.none, !torch.none) -> !x
  return %y : !x
}
