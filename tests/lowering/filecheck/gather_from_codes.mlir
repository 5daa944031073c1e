// CHECK: tensor.extract {{.*}} : tensor<3x2xi32>
// CHECK-LABEL: @quantized
// CHECK-NOT: [3,8],f32
// CHECK: call @packed_gather
!ids = !torch.vtensor<[5],si64>
!codes = !torch.vtensor<[3,2],si32>
!scales = !torch.vtensor<[3],f32>
!table = !torch.vtensor<[3,8],f32>
!y = !torch.vtensor<[5,8],f32>
func.func @quantized(%ids: !ids, %codes: !codes, %scales: !scales) -> !y {
  %none = torch.constant.none
  %no = torch.constant.bool false
  %last = torch.constant.int -1
  %table = torch.operator "anychip.dequantize"(%codes, %scales, %none, %none) {element = "int8", group = 0} : (!codes, !scales, !torch.none, !torch.none) -> !table
  %y = torch.aten.embedding %table, %ids, %last, %no, %no : !table, !ids, !torch.int, !torch.bool, !torch.bool -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: @float
// CHECK: torch.aten.embedding
!ids = !torch.vtensor<[5],si64>
!table = !torch.vtensor<[3,8],f32>
!y = !torch.vtensor<[5,8],f32>
func.func @float(%ids: !ids, %table: !table) -> !y {
  %no = torch.constant.bool false
  %last = torch.constant.int -1
  %y = torch.aten.embedding %table, %ids, %last, %no, %no : !table, !ids, !torch.int, !torch.bool, !torch.bool -> !y
  return %y : !y
}
