// CHECK-LABEL: @merged_axes
// CHECK: flow.tensor.reshape {{.*}} : tensor<?x?xf32>{{.*}} -> tensor<?xf32>
!x = !torch.vtensor<[?,?],f32>
!y = !torch.vtensor<[?],f32>
func.func @merged_axes(%x: !x {anychip.shape = "a, b"}) -> !y {
  %all = torch.constant.int -1
  %sizes = torch.prim.ListConstruct %all : (!torch.int) -> !torch.list<int>
  %y = torch.aten.view %x, %sizes {anychip.shape = "a*b"} : !x, !torch.list<int> -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: @static_sizes
// CHECK: torch.aten.view
!x = !torch.vtensor<[2,3],f32>
!y = !torch.vtensor<[6],f32>
func.func @static_sizes(%x: !x, %sizes: !torch.list<int>) -> !y {
  %y = torch.aten.view %x, %sizes : !x, !torch.list<int> -> !y
  return %y : !y
}
