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

// -----
// CHECK-LABEL: @into_a_row_and_then_padded
// CHECK: torch.aten.select.int
// CHECK: util.optimization_barrier
// CHECK: torch.aten.index_put
// CHECK: util.optimization_barrier
// CHECK: torch.aten.constant_pad_nd
!x = !torch.vtensor<[2,4],f32>
!row = !torch.vtensor<[4],f32>
!y = !torch.vtensor<[6],f32>
!i = !torch.vtensor<[4],si64>
func.func @into_a_row_and_then_padded(%x: !x, %index: !i, %values: !row) -> !y {
  %false = torch.constant.bool false
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %row = torch.aten.select.int %x, %0, %1 : !x, !torch.int, !torch.int -> !row
  %places = torch.prim.ListConstruct %index : (!i) -> !torch.list<vtensor>
  %new = torch.aten.index_put %row, %places, %values, %false : !row, !torch.list<vtensor>, !row, !torch.bool -> !row
  %sides = torch.prim.ListConstruct %1, %1 : (!torch.int, !torch.int) -> !torch.list<int>
  %y = torch.aten.constant_pad_nd %new, %sides, %0 : !row, !torch.list<int>, !torch.int -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: @a_slice_of_an_equal_tensor
// CHECK: torch.aten.slice.Tensor
// CHECK: util.optimization_barrier {{.*}} tensor<2xf32>
// CHECK: torch.aten.index_put
!x = !torch.vtensor<[4],f32>
!v = !torch.vtensor<[2],f32>
!i = !torch.vtensor<[2],si64>
func.func @a_slice_of_an_equal_tensor(%x: !x, %index: !i) -> !x {
  %false = torch.constant.bool false
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %target = torch.aten.cos %x : !x -> !x
  %equal = torch.aten.cos %x : !x -> !x
  %values = torch.aten.slice.Tensor %equal, %0, %0, %2, %1 : !x, !torch.int, !torch.int, !torch.int, !torch.int -> !v
  %places = torch.prim.ListConstruct %index : (!i) -> !torch.list<vtensor>
  %y = torch.aten.index_put %target, %places, %values, %false : !x, !torch.list<vtensor>, !v, !torch.bool -> !x
  return %y : !x
}
