// CHECK-LABEL: @padded_and_rounded
// CHECK: {key = "w:codes"{{.*}} -> !torch.vtensor<[3,2],si32>
// CHECK: torch.aten.constant_pad_nd
// CHECK: "anychip.dequantize"{{.*}} -> !torch.vtensor<[3,8],f32>
// CHECK: "anychip.round"{{.*}}over = "row"
// CHECK: "anychip.linear"
!x = !torch.vtensor<[5,6],f32>
!w = !torch.vtensor<[3,6],f32>
!y = !torch.vtensor<[5,3],f32>
func.func @padded_and_rounded(%x: !x) -> !y {
  %none = torch.constant.none
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !w
  %y = torch.operator "anychip.linear"(%x, %w, %none, %none) : (!x, !w, !torch.none, !torch.none) -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: @skipped
// CHECK-NOT: anychip.dequantize
!x = !torch.vtensor<[5,6],f32>
!w = !torch.vtensor<[3,6],f32>
!y = !torch.vtensor<[5,3],f32>
func.func @skipped(%x: !x) -> !y {
  %none = torch.constant.none
  %w = torch.operator "anychip.weight"() {key = "other"} : () -> !w
  %y = torch.operator "anychip.linear"(%x, %w, %none, %none) : (!x, !w, !torch.none, !torch.none) -> !y
  return %y : !y
}
