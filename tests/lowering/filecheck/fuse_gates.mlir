// CHECK-LABEL: @one_input
// CHECK: key = "gate+1"{{.*}} -> !torch.vtensor<[6,3],f32>
// CHECK: "anychip.linear"{{.*}}activation = "silu", gated = true
// CHECK-NEXT: return
!t = !torch.vtensor<[3,3],f32>
func.func @one_input(%x: !t, %z: !t) -> !t {
  %none = torch.constant.none
  %a = torch.operator "anychip.weight"() {key = "up"} : () -> !t
  %b = torch.operator "anychip.weight"() {key = "gate"} : () -> !t
  %up = torch.operator "anychip.linear"(%x, %a, %none, %none) : (!t, !t, !torch.none, !torch.none) -> !t
  %gate = torch.operator "anychip.linear"(%x, %b, %none, %none) {activation = "silu"} : (!t, !t, !torch.none, !torch.none) -> !t
  %r = torch.aten.mul.Tensor %up, %gate : !t, !t -> !t
  return %r : !t
}

// -----
// CHECK-LABEL: @two_inputs
// CHECK: torch.aten.mul.Tensor
!t = !torch.vtensor<[3,3],f32>
func.func @two_inputs(%x: !t, %z: !t) -> !t {
  %none = torch.constant.none
  %a = torch.operator "anychip.weight"() {key = "up"} : () -> !t
  %b = torch.operator "anychip.weight"() {key = "gate"} : () -> !t
  %up = torch.operator "anychip.linear"(%x, %a, %none, %none) : (!t, !t, !torch.none, !torch.none) -> !t
  %gate = torch.operator "anychip.linear"(%z, %b, %none, %none) {activation = "silu"} : (!t, !t, !torch.none, !torch.none) -> !t
  %r = torch.aten.mul.Tensor %up, %gate : !t, !t -> !t
  return %r : !t
}
