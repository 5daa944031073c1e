// CHECK-LABEL: @greatest
// CHECK: torch.aten.slice.Tensor
// CHECK: torch.aten.ne.Tensor
// CHECK-NOT: max_pool2d
!x = !torch.vtensor<[1,2,4,4],f32>
!y = !torch.vtensor<[1,2,2,2],f32>
func.func @greatest(%x: !x) -> !y {
  %no = torch.constant.bool false
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %zeros = torch.prim.ListConstruct %0 : (!torch.int) -> !torch.list<int>
  %ones = torch.prim.ListConstruct %1 : (!torch.int) -> !torch.list<int>
  %twos = torch.prim.ListConstruct %2 : (!torch.int) -> !torch.list<int>
  %y = torch.aten.max_pool2d %x, %twos, %twos, %zeros, %ones, %no : !x, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: @no_pooling
// CHECK: torch.aten.relu
!x = !torch.vtensor<[1,2,4,4],f32>
func.func @no_pooling(%x: !x) -> !x {
  %y = torch.aten.relu %x : !x -> !x
  return %y : !x
}
