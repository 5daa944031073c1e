// CHECK: linalg.generic {{.*}}"reduction"{{.*}} ins({{.*}} : tensor<3x2xi32>, tensor<5x8xf32>
// CHECK: arith.shrsi
// CHECK-LABEL: @unpacked_in_the_loop
// CHECK-NOT: [3,8],f32
// CHECK: call @packed_product
// CHECK: torch.aten.mul.Tensor
!x = !torch.vtensor<[5,8],f32>
!codes = !torch.vtensor<[3,2],si32>
!scales = !torch.vtensor<[3],f32>
!w = !torch.vtensor<[3,8],f32>
!y = !torch.vtensor<[5,3],f32>
func.func @unpacked_in_the_loop(%x: !x, %codes: !codes, %scales: !scales) -> !y {
  %none = torch.constant.none
  %w = torch.operator "anychip.dequantize"(%codes, %scales, %none, %none) {element = "int8", group = 0} : (!codes, !scales, !torch.none, !torch.none) -> !w
  %y = torch.operator "anychip.linear"(%x, %w, %none, %none) : (!x, !w, !torch.none, !torch.none) -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: @float
// CHECK: "anychip.linear"
!x = !torch.vtensor<[5,8],f32>
!w = !torch.vtensor<[3,8],f32>
!y = !torch.vtensor<[5,3],f32>
func.func @float(%x: !x, %w: !w) -> !y {
  %none = torch.constant.none
  %y = torch.operator "anychip.linear"(%x, %w, %none, %none) : (!x, !w, !torch.none, !torch.none) -> !y
  return %y : !y
}
