// CHECK-LABEL: @padded_unevenly
// CHECK-NOT: constant_pad_nd
// CHECK: "anychip.convolution"(%arg0, %arg1{{.*}}after = "2,1", before = "1,1"
!x = !torch.vtensor<[1,2,4,4],f32>
!p = !torch.vtensor<[1,2,5,4],f32>
!w = !torch.vtensor<[2,2,3,3],f32>
func.func @padded_unevenly(%x: !x, %w: !w) -> !p {
  %none = torch.constant.none
  %no = torch.constant.bool false
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %ones = torch.prim.ListConstruct %1, %1 : (!torch.int, !torch.int) -> !torch.list<int>
  %margins = torch.prim.ListConstruct %0, %0, %0, %1 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %p = torch.aten.constant_pad_nd %x, %margins, %0 : !x, !torch.list<int>, !torch.int -> !p
  %y = torch.aten.convolution %p, %w, %none, %ones, %ones, %ones, %no, %ones, %1 : !p, !w, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int -> !p
  return %y : !p
}

// -----
// CHECK-LABEL: @dynamic_weight
// CHECK: torch.aten.convolution
!x = !torch.vtensor<[1,2,4,4],f32>
!w = !torch.vtensor<[2,2,?,3],f32>
!y = !torch.vtensor<[1,2,?,4],f32>
func.func @dynamic_weight(%x: !x, %w: !w) -> !y {
  %none = torch.constant.none
  %no = torch.constant.bool false
  %1 = torch.constant.int 1
  %ones = torch.prim.ListConstruct %1, %1 : (!torch.int, !torch.int) -> !torch.list<int>
  %y = torch.aten.convolution %x, %w, %none, %ones, %ones, %ones, %no, %ones, %1 : !x, !w, !torch.none, !torch.list<int>, !torch.list<int>, !torch.list<int>, !torch.bool, !torch.list<int>, !torch.int -> !y
  return %y : !y
}
