// CHECK-LABEL: @into_itself
// CHECK: util.optimization_barrier
// CHECK: %[[VALUES:.*]] = torch_c.from_builtin_tensor
// CHECK: torch.aten.index_put %arg0, %{{.*}}, %[[VALUES]]
!x = !torch.vtensor<[4],f32>
!i = !torch.vtensor<[4],si64>
func.func @into_itself(%x: !x, %index: !i) -> !x {
  %false = torch.constant.bool false
  %places = torch.prim.ListConstruct %index : (!i) -> !torch.list<vtensor>
  %y = torch.aten.index_put %x, %places, %x, %false : !x, !torch.list<vtensor>, !x, !torch.bool -> !x
  return %y : !x
}

// -----
// CHECK-LABEL: @into_another
// CHECK-NOT: util.optimization_barrier
// CHECK: return
!x = !torch.vtensor<[4],f32>
!i = !torch.vtensor<[4],si64>
func.func @into_another(%x: !x, %index: !i, %values: !x) -> !x {
  %false = torch.constant.bool false
  %places = torch.prim.ListConstruct %index : (!i) -> !torch.list<vtensor>
  %y = torch.aten.index_put %x, %places, %values, %false : !x, !torch.list<vtensor>, !x, !torch.bool -> !x
  return %y : !x
}
