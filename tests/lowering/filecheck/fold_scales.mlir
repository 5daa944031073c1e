// CHECK-LABEL: @shifted_and_scaled
// CHECK: key = "w*scale"
// CHECK: key = "w*shift"
// CHECK: %[[Y:.*]] = torch.operator "anychip.linear"
// CHECK-NEXT: return %[[Y]]
!t = !torch.vtensor<[3,3],f32>
!v = !torch.vtensor<[3],f32>
func.func @shifted_and_scaled(%x: !t) -> !t {
  %none = torch.constant.none
  %1 = torch.constant.int 1
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !t
  %mean = torch.operator "anychip.weight"() {key = "mean"} : () -> !v
  %variance = torch.operator "anychip.weight"() {key = "variance"} : () -> !v
  %y = torch.operator "anychip.linear"(%x, %w, %none, %none) : (!t, !t, !torch.none, !torch.none) -> !t
  %scale = torch.aten.rsqrt %variance : !v -> !v
  %centered = torch.aten.sub.Tensor %y, %mean, %1 : !t, !v, !torch.int -> !t
  %r = torch.aten.mul.Tensor %centered, %scale : !t, !v -> !t
  return %r : !t
}

// -----
// CHECK-LABEL: @scaled_by_row
// CHECK: torch.aten.mul.Tensor
!t = !torch.vtensor<[3,3],f32>
!v = !torch.vtensor<[3,1],f32>
func.func @scaled_by_row(%x: !t) -> !t {
  %none = torch.constant.none
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !t
  %scale = torch.operator "anychip.weight"() {key = "scale"} : () -> !v
  %y = torch.operator "anychip.linear"(%x, %w, %none, %none) : (!t, !t, !torch.none, !torch.none) -> !t
  %r = torch.aten.mul.Tensor %y, %scale : !t, !v -> !t
  return %r : !t
}
