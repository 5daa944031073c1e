// CHECK-LABEL: @activation_then_residual
// CHECK: %[[Y:.*]] = torch.operator "anychip.linear"(%arg0, %arg1, %none{{.*}}, %arg0) {activation = "gelu_tanh"}
// CHECK-NEXT: return %[[Y]]
!t = !torch.vtensor<[3,3],f32>
func.func @activation_then_residual(%x: !t, %w: !t) -> !t {
  %none = torch.constant.none
  %1 = torch.constant.int 1
  %tanh = torch.constant.str "tanh"
  %y = torch.operator "anychip.linear"(%x, %w, %none, %none) : (!t, !t, !torch.none, !torch.none) -> !t
  %g = torch.aten.gelu %y, %tanh : !t, !torch.str -> !t
  %r = torch.aten.add.Tensor %x, %g, %1 : !t, !t, !torch.int -> !t
  return %r : !t
}

// -----
// CHECK-LABEL: @residual_then_activation
// CHECK: torch.aten.relu
!t = !torch.vtensor<[3,3],f32>
func.func @residual_then_activation(%x: !t, %w: !t) -> !t {
  %none = torch.constant.none
  %y = torch.operator "anychip.linear"(%x, %w, %none, %x) : (!t, !t, !torch.none, !t) -> !t
  %r = torch.aten.relu %y : !t -> !t
  return %r : !t
}
