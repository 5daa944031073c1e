// CHECK-LABEL: @quick
// CHECK-NEXT: "anychip.quick_gelu"(%arg0)
!t = !torch.vtensor<[4],f32>
func.func @quick(%x: !t) -> !t {
  %slope = torch.constant.float 1.702
  %scaled = torch.aten.mul.Scalar %x, %slope : !t, !torch.float -> !t
  %share = torch.aten.sigmoid %scaled : !t -> !t
  %y = torch.aten.mul.Tensor %share, %x : !t, !t -> !t
  return %y : !t
}

// -----
// CHECK-LABEL: @silu
// CHECK-NEXT: torch.aten.silu %arg0
!t = !torch.vtensor<[4],f32>
func.func @silu(%x: !t) -> !t {
  %slope = torch.constant.float 1.0
  %scaled = torch.aten.mul.Scalar %x, %slope : !t, !torch.float -> !t
  %share = torch.aten.sigmoid %scaled : !t -> !t
  %y = torch.aten.mul.Tensor %share, %x : !t, !t -> !t
  return %y : !t
}

// -----
// CHECK-LABEL: @another_slope
// CHECK: torch.aten.sigmoid
!t = !torch.vtensor<[4],f32>
func.func @another_slope(%x: !t) -> !t {
  %slope = torch.constant.float 1.7
  %scaled = torch.aten.mul.Scalar %x, %slope : !t, !torch.float -> !t
  %share = torch.aten.sigmoid %scaled : !t -> !t
  %y = torch.aten.mul.Tensor %share, %x : !t, !t -> !t
  return %y : !t
}
