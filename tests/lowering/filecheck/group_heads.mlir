// CHECK-LABEL: @repeated_for_each_group
// CHECK: "anychip.attention"
// CHECK-SAME: (!torch.vtensor<[1,6,8,4],f32>, !torch.vtensor<[1,2,8,4],f32>, !torch.vtensor<[1,2,8,4],f32>,
!q = !torch.vtensor<[1,6,8,4],f32>
!k = !torch.vtensor<[1,2,1,8,4],f32>
!wide = !torch.vtensor<[1,2,3,8,4],f32>
func.func @repeated_for_each_group(%q: !q, %k: !k, %sizes: !torch.list<int>) -> !q {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %wide = torch.aten.expand %k, %sizes, %false : !k, !torch.list<int>, !torch.bool -> !wide
  %all = torch.aten.view %wide, %sizes : !wide, !torch.list<int> -> !q
  %r = torch.operator "anychip.attention"(%q, %all, %all, %none) {scale = 1.0} : (!q, !q, !q, !torch.none) -> !q
  return %r : !q
}

// -----
// Here the heads alternate, which is another grouping.
// CHECK-LABEL: @tiled
// CHECK: torch.aten.expand
!q = !torch.vtensor<[1,6,8,4],f32>
!k = !torch.vtensor<[1,1,2,8,4],f32>
!wide = !torch.vtensor<[1,3,2,8,4],f32>
func.func @tiled(%q: !q, %k: !k, %sizes: !torch.list<int>) -> !q {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %wide = torch.aten.expand %k, %sizes, %false : !k, !torch.list<int>, !torch.bool -> !wide
  %all = torch.aten.view %wide, %sizes : !wide, !torch.list<int> -> !q
  %r = torch.operator "anychip.attention"(%q, %all, %all, %none) {scale = 1.0} : (!q, !q, !q, !torch.none) -> !q
  return %r : !q
}
