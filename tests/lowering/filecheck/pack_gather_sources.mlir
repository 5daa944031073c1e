// CHECK-LABEL: @every_other_column
// CHECK: torch.aten.slice.Tensor
// CHECK: util.optimization_barrier
// CHECK: torch.aten.gather
!x = !torch.vtensor<[2,8],f32>
!y = !torch.vtensor<[2,4],f32>
!i = !torch.vtensor<[2,4],si64>
func.func @every_other_column(%x: !x, %index: !i) -> !y {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %8 = torch.constant.int 8
  %false = torch.constant.bool false
  %s = torch.aten.slice.Tensor %x, %1, %0, %8, %2 : !x, !torch.int, !torch.int, !torch.int, !torch.int -> !y
  %y = torch.aten.gather %s, %1, %index, %false : !y, !torch.int, !i, !torch.bool -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: @adjacent_columns
// CHECK-NOT: util.optimization_barrier
// CHECK: return
!x = !torch.vtensor<[2,8],f32>
!y = !torch.vtensor<[2,4],f32>
!i = !torch.vtensor<[2,4],si64>
func.func @adjacent_columns(%x: !x, %index: !i) -> !y {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %4 = torch.constant.int 4
  %false = torch.constant.bool false
  %s = torch.aten.slice.Tensor %x, %1, %0, %4, %1 : !x, !torch.int, !torch.int, !torch.int, !torch.int -> !y
  %y = torch.aten.gather %s, %1, %index, %false : !y, !torch.int, !i, !torch.bool -> !y
  return %y : !y
}
