// CHECK-LABEL: @three_channels
// CHECK: {key = "w+zeros"{{.*}} -> !torch.vtensor<[2,4,1,1],f32>
// CHECK: torch.aten.constant_pad_nd{{.*}} -> !torch.vtensor<[1,4,5,5],f32>
// CHECK: "anychip.convolution"
!x = !torch.vtensor<[1,3,5,5],f32>
!w = !torch.vtensor<[2,3,1,1],f32>
!y = !torch.vtensor<[1,2,5,5],f32>
func.func @three_channels(%x: !x) -> !y {
  %none = torch.constant.none
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !w
  %y = torch.operator "anychip.convolution"(%x, %w, %none, %none) : (!x, !w, !torch.none, !torch.none) -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: @four_channels
// CHECK-NOT: constant_pad_nd
!x = !torch.vtensor<[1,4,5,5],f32>
!w = !torch.vtensor<[2,4,1,1],f32>
!y = !torch.vtensor<[1,2,5,5],f32>
func.func @four_channels(%x: !x) -> !y {
  %none = torch.constant.none
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !w
  %y = torch.operator "anychip.convolution"(%x, %w, %none, %none) : (!x, !w, !torch.none, !torch.none) -> !y
  return %y : !y
}
