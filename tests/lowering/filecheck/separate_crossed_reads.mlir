// CHECK-LABEL: @times_its_transpose
// CHECK: torch.aten.permute
// CHECK: util.optimization_barrier
// CHECK: torch.aten.mul.Tensor
!a = !torch.vtensor<[3,3],f32>
func.func @times_its_transpose(%x: !a) -> !a {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %swap = torch.prim.ListConstruct %1, %0 : (!torch.int, !torch.int) -> !torch.list<int>
  %m = torch.aten.mm %x, %x : !a, !a -> !a
  %t = torch.aten.permute %m, %swap : !a, !torch.list<int> -> !a
  %y = torch.aten.mul.Tensor %m, %t : !a, !a -> !a
  return %y : !a
}

// -----
// CHECK-LABEL: @read_twice_along_the_same_axes
// CHECK-NOT: util.optimization_barrier
// CHECK: return
!a = !torch.vtensor<[3,3],f32>
func.func @read_twice_along_the_same_axes(%x: !a) -> !a {
  %m = torch.aten.mm %x, %x : !a, !a -> !a
  %e = torch.aten.exp %m : !a -> !a
  %y = torch.aten.mul.Tensor %m, %e : !a, !a -> !a
  return %y : !a
}
