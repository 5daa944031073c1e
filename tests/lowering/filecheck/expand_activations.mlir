// CHECK-LABEL: @by_tanh
// CHECK: torch.aten.sigmoid
// CHECK-NOT: gelu
!t = !torch.vtensor<[3],f32>
func.func @by_tanh(%x: !t) -> !t {
  %form = torch.constant.str "tanh"
  %y = torch.aten.gelu %x, %form : !t, !torch.str -> !t
  return %y : !t
}

// -----
// CHECK-LABEL: @by_erf
// CHECK: torch.aten.gelu
!t = !torch.vtensor<[3],f32>
func.func @by_erf(%x: !t) -> !t {
  %form = torch.constant.str "none"
  %y = torch.aten.gelu %x, %form : !t, !torch.str -> !t
  return %y : !t
}
