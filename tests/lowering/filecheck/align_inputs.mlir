// CHECK-LABEL: @large
// CHECK: %[[X:.*]] = torch.aten.constant_pad_nd %arg0{{.*}} -> !torch.vtensor<[512,16],f16>
// CHECK: %[[W:.*]] = torch.aten.constant_pad_nd {{.*}} -> !torch.vtensor<[256,16],f16>
// CHECK: "anychip.linear"(%[[X]], %[[W]],
!x = !torch.vtensor<[512,13],f16>
!w = !torch.vtensor<[256,13],f16>
!y = !torch.vtensor<[512,256],f16>
func.func @large(%x: !x) -> !y {
  %none = torch.constant.none
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !w
  %y = torch.operator "anychip.linear"(%x, %w, %none, %none) : (!x, !w, !torch.none, !torch.none) -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: @few_rows
// CHECK-NOT: constant_pad_nd
!x = !torch.vtensor<[8,13],f16>
!w = !torch.vtensor<[256,13],f16>
!y = !torch.vtensor<[8,256],f16>
func.func @few_rows(%x: !x) -> !y {
  %none = torch.constant.none
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !w
  %y = torch.operator "anychip.linear"(%x, %w, %none, %none) : (!x, !w, !torch.none, !torch.none) -> !y
  return %y : !y
}
