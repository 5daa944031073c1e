// CHECK-LABEL: @broadcast_batch
// CHECK: torch.aten.expand {{.*}} -> !torch.vtensor<[?,3,5,6],f32>
// CHECK: torch.aten.bmm {{.*}} {anychip.shape = "3*n, 4, 6"}
!x = !torch.vtensor<[?,3,4,5],f32>
!y = !torch.vtensor<[3,5,6],f32>
!r = !torch.vtensor<[?,3,4,6],f32>
func.func @broadcast_batch(%x: !x {anychip.shape = "n, 3, 4, 5"}, %y: !y) -> !r {
  %r = torch.aten.matmul %x, %y {anychip.shape = "n, 3, 4, 6"} : !x, !y -> !r
  return %r : !r
}

// -----
// CHECK-LABEL: @already_flat
// CHECK-NEXT: torch.aten.mm
!t = !torch.vtensor<[3,3],f32>
func.func @already_flat(%x: !t) -> !t {
  %r = torch.aten.mm %x, %x : !t, !t -> !t
  return %r : !t
}
