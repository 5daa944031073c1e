// CHECK-LABEL: @attention_in_f16
// CHECK: torch.aten.bmm {{.*}} -> !torch.vtensor<[2,8,8],f32>
// CHECK: torch.aten.le.Tensor
// CHECK: torch.aten.exp {{.*}} -> !torch.vtensor<[1,2,8,8],f32>
// CHECK: torch.aten.bmm {{.*}} -> !torch.vtensor<[2,8,4],f32>
// CHECK-NOT: anychip.attention
!t = !torch.vtensor<[1,2,8,4],f16>
func.func @attention_in_f16(%q: !t) -> !t {
  %none = torch.constant.none
  %r = torch.operator "anychip.attention"(%q, %q, %q, %none) {causal = true, scale = 0.5, empty_rows = "zero"} : (!t, !t, !t, !torch.none) -> !t
  return %r : !t
}

// -----
// CHECK-LABEL: @a_weight_is_no_fused_op
// CHECK: anychip.weight
!t = !torch.vtensor<[2],f32>
func.func @a_weight_is_no_fused_op() -> !t {
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !t
  return %w : !t
}
