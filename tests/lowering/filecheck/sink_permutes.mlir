// CHECK-LABEL: @channels_last
// CHECK: torch.aten.sigmoid %arg0
// CHECK: torch.aten.permute
!x = !torch.vtensor<[1,4,5,3],f32>
!y = !torch.vtensor<[1,3,4,5],f32>
func.func @channels_last(%x: !x) -> !y {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %3 = torch.constant.int 3
  %order = torch.prim.ListConstruct %0, %3, %1, %2 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %p = torch.aten.permute %x, %order : !x, !torch.list<int> -> !y
  %y = torch.aten.sigmoid %p : !y -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: @another_order
// CHECK: torch.aten.permute
// CHECK-NEXT: torch.aten.sigmoid
!x = !torch.vtensor<[1,4,5,3],f32>
!y = !torch.vtensor<[1,5,4,3],f32>
func.func @another_order(%x: !x) -> !y {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %3 = torch.constant.int 3
  %order = torch.prim.ListConstruct %0, %2, %1, %3 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %p = torch.aten.permute %x, %order : !x, !torch.list<int> -> !y
  %y = torch.aten.sigmoid %p : !y -> !y
  return %y : !y
}

// -----
// Among vectors, the permutation of the other operand would be the next to move.
// CHECK-LABEL: @vectors
// CHECK: torch.aten.permute
// CHECK-NEXT: torch.aten.mul.Tensor
!x = !torch.vtensor<[4,1,1],f32>
func.func @vectors(%x: !x, %y: !x) -> !x {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %order = torch.prim.ListConstruct %0, %2, %1 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %p = torch.aten.permute %x, %order : !x, !torch.list<int> -> !x
  %z = torch.aten.mul.Tensor %p, %y : !x, !x -> !x
  return %z : !x
}
