// CHECK-LABEL: @round_trip
// CHECK-NEXT: return %arg0
!a = !torch.vtensor<[2,3],f32>
!b = !torch.vtensor<[3,2],f32>
func.func @round_trip(%x: !a) -> !a {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %none = torch.constant.none
  %swap = torch.prim.ListConstruct %1, %0 : (!torch.int, !torch.int) -> !torch.list<int>
  %t = torch.aten.permute %x, %swap : !a, !torch.list<int> -> !b
  %copy = torch.aten.clone %t, %none : !b, !torch.none -> !b
  %back = torch.aten.permute %copy, %swap : !b, !torch.list<int> -> !a
  return %back : !a
}

// -----
// CHECK-LABEL: @slice_of_the_same_named_size
// CHECK-NEXT: return %arg0
!a = !torch.vtensor<[?],f32>
func.func @slice_of_the_same_named_size(%x: !a {anychip.shape = "n"}, %end: !torch.int) -> !a {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %s = torch.aten.slice.Tensor %x, %0, %0, %end, %1 {anychip.shape = "n"} : !a, !torch.int, !torch.int, !torch.int, !torch.int -> !a
  return %s : !a
}

// -----
// CHECK-LABEL: @slice_of_an_unknown_size
// CHECK: torch.aten.slice.Tensor
!a = !torch.vtensor<[?],f32>
func.func @slice_of_an_unknown_size(%x: !a, %end: !torch.int) -> !a {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %s = torch.aten.slice.Tensor %x, %0, %0, %end, %1 : !a, !torch.int, !torch.int, !torch.int, !torch.int -> !a
  return %s : !a
}
