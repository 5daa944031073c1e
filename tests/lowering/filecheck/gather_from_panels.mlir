// CHECK-LABEL: @tied
// CHECK-NOT: vtensor<[20,8],f32>
// CHECK: call @gather_{{.*}} : (tensor<2x8x16xf32>, tensor<3xi64>, tensor<3x8xf32>) -> tensor<3x8xf32>
!table = !torch.vtensor<[20,8],f32>
!packed = !torch.vtensor<[2,8,16],f32>
!ids = !torch.vtensor<[3],si64>
!rows = !torch.vtensor<[3,8],f32>
func.func @tied(%ids: !ids) -> (!rows, !packed) {
  %padding = torch.constant.int -1
  %false = torch.constant.bool false
  %table = torch.operator "anychip.weight"() {key = "table"} : () -> !table
  %rows = torch.aten.embedding %table, %ids, %padding, %false, %false : !table, !ids, !torch.int, !torch.bool, !torch.bool -> !rows
  %packed = torch.operator "anychip.weight"() {key = "table", panel = 16} : () -> !packed
  return %rows, %packed : !rows, !packed
}

// -----
// CHECK-LABEL: @untied
// CHECK: torch.aten.embedding
!table = !torch.vtensor<[20,8],f32>
!packed = !torch.vtensor<[2,8,16],f32>
!ids = !torch.vtensor<[3],si64>
!rows = !torch.vtensor<[3,8],f32>
func.func @untied(%ids: !ids) -> (!rows, !packed) {
  %padding = torch.constant.int -1
  %false = torch.constant.bool false
  %table = torch.operator "anychip.weight"() {key = "table"} : () -> !table
  %rows = torch.aten.embedding %table, %ids, %padding, %false, %false : !table, !ids, !torch.int, !torch.bool, !torch.bool -> !rows
  %packed = torch.operator "anychip.weight"() {key = "head", panel = 16} : () -> !packed
  return %rows, %packed : !rows, !packed
}
