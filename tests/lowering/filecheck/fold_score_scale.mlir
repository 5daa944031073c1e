// CHECK-LABEL: @before_the_heads_are_split
// CHECK-NOT: torch.aten.mul
// CHECK: "anychip.attention"{{.*}} {scale = 1.250000e-01 : f64}
!flat = !torch.vtensor<[2,8,4],f32>
!q = !torch.vtensor<[2,1,8,4],f32>
func.func @before_the_heads_are_split(%x: !flat, %k: !q) -> !q {
  %none = torch.constant.none
  %factor = torch.constant.float 0.25
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %4 = torch.constant.int 4
  %8 = torch.constant.int 8
  %shape = torch.prim.ListConstruct %2, %1, %8, %4 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %scaled = torch.aten.mul.Scalar %x, %factor : !flat, !torch.float -> !flat
  %q = torch.aten.view %scaled, %shape : !flat, !torch.list<int> -> !q
  %r = torch.operator "anychip.attention"(%q, %k, %k, %none) {scale = 0.5 : f64} : (!q, !q, !q, !torch.none) -> !q
  return %r : !q
}

// -----
// CHECK-LABEL: @also_the_keys
// CHECK: torch.aten.mul
!q = !torch.vtensor<[2,1,8,4],f32>
func.func @also_the_keys(%x: !q) -> !q {
  %none = torch.constant.none
  %factor = torch.constant.float 0.25
  %q = torch.aten.mul.Scalar %x, %factor : !q, !torch.float -> !q
  %r = torch.operator "anychip.attention"(%q, %q, %x, %none) {scale = 0.5 : f64} : (!q, !q, !q, !torch.none) -> !q
  return %r : !q
}
