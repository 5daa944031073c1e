// CHECK-LABEL: @into_a_constant
// CHECK: util.optimization_barrier
// CHECK: %[[OWN:.*]] = torch.aten.where.self
// CHECK: torch.aten.index_put %[[OWN]]
!x = !torch.vtensor<[4],f32>
!i = !torch.vtensor<[4],si64>
func.func @into_a_constant(%values: !x, %index: !i) -> !x {
  %false = torch.constant.bool false
  %x = torch.vtensor.literal(dense<0.0> : tensor<4xf32>) : !x
  %places = torch.prim.ListConstruct %index : (!i) -> !torch.list<vtensor>
  %y = torch.aten.index_put %x, %places, %values, %false : !x, !torch.list<vtensor>, !x, !torch.bool -> !x
  return %y : !x
}

// -----
// CHECK-LABEL: @into_an_argument
// CHECK-NOT: util.optimization_barrier
// CHECK: return
!x = !torch.vtensor<[4],f32>
!i = !torch.vtensor<[4],si64>
func.func @into_an_argument(%x: !x, %index: !i, %values: !x) -> !x {
  %false = torch.constant.bool false
  %places = torch.prim.ListConstruct %index : (!i) -> !torch.list<vtensor>
  %y = torch.aten.index_put %x, %places, %values, %false : !x, !torch.list<vtensor>, !x, !torch.bool -> !x
  return %y : !x
}
