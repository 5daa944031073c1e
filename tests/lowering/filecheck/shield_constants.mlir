// CHECK-LABEL: @constant
// CHECK: util.optimization_barrier
// CHECK: torch.aten.to.dtype{{.*}} -> !torch.vtensor<[4],ui8>
!a = !torch.vtensor<[4],si32>
!b = !torch.vtensor<[4],ui8>
func.func @constant() -> !b {
  %x = torch.vtensor.literal(dense<200> : tensor<4xsi32>) : !a
  %byte = torch.constant.int 0
  %false = torch.constant.bool false
  %none = torch.constant.none
  %y = torch.aten.to.dtype %x, %byte, %false, %false, %none : !a, !torch.int, !torch.bool, !torch.bool, !torch.none -> !b
  return %y : !b
}

// -----
// CHECK-LABEL: @argument
// CHECK-NOT: util.optimization_barrier
// CHECK: return
!a = !torch.vtensor<[4],si32>
!b = !torch.vtensor<[4],ui8>
func.func @argument(%x: !a) -> !b {
  %byte = torch.constant.int 0
  %false = torch.constant.bool false
  %none = torch.constant.none
  %y = torch.aten.to.dtype %x, %byte, %false, %false, %none : !a, !torch.int, !torch.bool, !torch.bool, !torch.none -> !b
  return %y : !b
}
